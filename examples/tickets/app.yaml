# A support agent in YAML alone. The model chooses the words and the amount, and nothing else:
# the customer, the ticket and the address to mail are bound to the event.
allowed_hosts: ["${API_HOST}", "${MAIL_HOST}"]
screening: {mask: [email, card]}

agents:
  support:
    topics: [tickets]
    start: latest
    event_id: /message_id
    identity: {user: event.customer}
    instructions: >-
      Look the customer up and search the knowledge base. Refund an order that was charged twice.
      Note on the ticket what you did, then mail the customer once.
    model:
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY}
    tools: [customer, search, refund, update_ticket, mail]

tools:
  customer:
    description: The customer who wrote, with their latest order.
    effect: read
    http: GET ${API_URL}/crm/customers/{customer}
    bind: {customer: identity.user}
    auth:
      client_credentials:
        token_url: ${API_URL}/oauth/token
        client_id: support-agent
        client_secret: ${CRM_SECRET}
    contract:
      fields: {email: /email, order: /last_order/id, total: /last_order/total}

  search:
    description: Search the knowledge base.
    effect: read
    http: GET ${API_URL}/knowledge/articles
    parameters: {type: object, required: [words], properties: {words: {type: string}}}
    query: {q: "{words}", locale: en}
    records: {items: /results, id: /id, total: /count, limit: 3}
    cache: true
    contract:
      fields: {id: /id, text: /body}

  refund:
    description: Refund the latest order, in whole or in part.
    effect: write
    http: POST ${API_URL}/payments/refunds
    auth: {bearer: "${PAYMENTS_KEY}"}
    parameters:
      type: object
      required: [amount]
      properties: {amount: {type: number, exclusiveMinimum: 0}}
    requires: [customer]
    bind: {order: results.customer.order}
    form: {charge: "{order}", amount: "{amount}", metadata: {by: support-agent}}
    approval: {unless: arguments.amount <= results.customer.total}
    business_key: arguments.order
    contract:
      fields: {id: /id}

  update_ticket:
    description: Add a private note to the ticket, and set its status.
    effect: write
    http: PUT ${API_URL}/desk/tickets/{ticket}
    auth:
      basic: {user: support-agent, password: "${DESK_PASSWORD}"}
    parameters:
      type: object
      required: [note, status]
      properties: {note: {type: string}, status: {enum: [pending, solved]}}
    bind: {ticket: event.ticket}
    body:
      ticket: {status: "{status}", comment: {body: "{note}", public: false}}
    approval: never
    contract:
      fields: {}  # It answers 204, with no body.

  mail:
    description: Mail the customer.
    smtp:
      url: ${MAIL_URL}
      sender: Support <support@example.com>
      require_tls: ${MAIL_TLS:-true}
    requires: [customer]
    bind: {to: results.customer.email, subject: event.subject, in_reply_to: event.message_id}
    approval: never
