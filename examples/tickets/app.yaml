# A support agent in YAML alone. The model chooses the words and the amount, and nothing else:
# the customer, the ticket and the address to mail are bound to the event. Publish each message
# with its ticket as the key, so that a ticket's messages become one conversation.
allowed_hosts: ["${API_HOST}", "${MAIL_HOST}"]
screening: {mask: [email, card]}

agents:
  support:
    topics: [tickets]
    start: latest
    event_id: /message_id
    identity: {user: event.customer}
    debounce_seconds: ${QUIET_SECONDS:-5}
    stop_stale_writes: [mail]
    instructions: >-
      Look the customer up and search the knowledge base. Refund an order that was charged twice.
      If something is unclear, mail a question and wait for the answer. Hand a suspected theft to
      the fraud team. Note on the ticket what you did, then mail the customer once.
    model: &model
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY}
    tools: [customer, search, refund, update_ticket, mail, wait_for_answer, ask_fraud_team]

  fraud:
    instructions: Decide whether the customer's card is being misused, and block it if so.
    model: *model
    tools: [block_card]

  digest:
    schedule: ${DIGEST_SCHEDULE:-0 8 * * *}
    timezone: Europe/Oslo
    instructions: Mail the team lead a short digest of the open tickets.
    model: *model
    tools: [open_tickets, mail_digest]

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

  wait_for_answer:
    next_event: {timeout_seconds: 86400}

  ask_fraud_team:
    description: Have a suspected theft looked into. The result is the fraud team's verdict.
    delegate: fraud
    bind: {messages: "events.map(message, message.text)"}

  block_card:
    description: Block the customer's card. A person approves this.
    effect: write
    http: POST ${API_URL}/payments/blocks
    auth: {bearer: "${PAYMENTS_KEY}"}
    bind: {customer: identity.user}
    contract:
      fields: {id: /id}

  open_tickets:
    description: The tickets that are not solved yet.
    effect: read
    http: GET ${API_URL}/desk/tickets?status=open
    auth:
      basic: {user: support-agent, password: "${DESK_PASSWORD}"}
    records: {items: /tickets, id: /id, total: /count}
    contract:
      fields: {id: /id, subject: /subject}

  mail_digest:
    description: Mail the team lead.
    smtp:
      url: ${MAIL_URL}
      sender: Support <support@example.com>
      require_tls: ${MAIL_TLS:-true}
    bind: {to: '"lead@example.com"'}
    approval: never
