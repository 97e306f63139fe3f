# Answers stock questions from an ERP, and replies on the help desk.
allowed_hosts: ["${ERP_HOST:-127.0.0.1}", "${DESK_HOST:-127.0.0.1}"]

agents:
  stock:
    topics: [tickets]
    start: latest
    event_id: /id
    instructions: Find out what the customer wants to know about stock or orders, and reply.
    model:
      name: openai:gpt-5-mini
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY}
    tools: [stock, open_orders, reply]

tools:
  stock:
    description: How many of an item can be sold now.
    effect: read
    http: GET ${ERP_URL}/stock/{sku}
    parameters: {type: object, required: [sku], properties: {sku: {type: string}}}
    contract:
      schema: {type: object, properties: {availableQty: {type: integer}}}
      fields:
        available: /availableQty
        restock_date: {path: /restock/date, optional: true}
  open_orders:
    description: All orders that have not shipped.
    effect: read
    http: GET ${ERP_URL}/orders
    records: {items: /items, id: /id, total: /total, next: {cursor: /next, parameter: cursor}}
    contract:
      fields: {id: /id, status: /status}
  reply:
    description: Reply to the customer on a ticket.
    effect: write
    http: POST ${DESK_URL}/tickets/{ticket}/replies
    parameters:
      type: object
      required: [ticket, text]
      properties: {ticket: {type: string}, text: {type: string}}
    idempotent: true
    approval: never
    contract:
      fields: {id: /id}
