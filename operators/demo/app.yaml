allowed_hosts: [127.0.0.1]
worker:
  session_timeout_seconds: 4

agents:
  support:
    topics: [tickets]
    start: earliest
    event_id: /id
    task_type: 'has(event.order) ? "refund" : "question"'
    instructions: >-
      You answer a bank's support tickets. Look the customer up and search the knowledge base.
      If the ticket names an order that was charged twice, refund it. Then reply on the ticket
      once, mail the customer once, and finish with one sentence on what you did.
    model:
      name: ${DEMO_MODEL}
      base_url: ${DEMO_MODEL_URL}
      api_key: ${DEMO_MODEL_KEY}
    tools: [customer, search, refund, reply, mail]
    max_in_flight: ${DEMO_IN_FLIGHT}

tools:
  customer:
    description: A customer's plan and address.
    effect: read
    http: GET ${DEMO_URL}/crm/customers/{customer}
    parameters: {type: object, required: [customer], properties: {customer: {type: string}}}
    contract:
      fields: {plan: /plan, email: /email}
  search:
    description: The knowledge base article that best answers a question.
    effect: read
    http: GET ${DEMO_URL}/knowledge/search
    parameters: {type: object, required: [query], properties: {query: {type: string}}}
    contract:
      fields: {article: /article}
  refund:
    # The server ignores idempotency keys, and a person approves each call.
    description: Refund an order.
    effect: write
    http: POST ${DEMO_URL}/crm/orders/{order}/refunds
    parameters:
      type: object
      required: [order, amount]
      properties: {order: {type: string}, amount: {type: number}}
    contract:
      fields: {id: /id}
  reply:
    description: Reply on a ticket.
    effect: write
    http: POST ${DEMO_URL}/desk/tickets/{ticket}/replies
    parameters:
      type: object
      required: [ticket, text]
      properties: {ticket: {type: string}, text: {type: string}}
    idempotent: true
    approval: never
    contract:
      fields: {id: /id}
  mail:
    description: Mail a customer.
    effect: write
    http: POST ${DEMO_URL}/mailer/messages
    parameters:
      type: object
      required: [to, text]
      properties: {to: {type: string}, text: {type: string}}
    idempotent: true
    approval: never
    contract:
      fields: {id: /id}
