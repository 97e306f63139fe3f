# Answers stock questions from an ERP that is half-way through renaming a field.
allowed_hosts: ["${ERP_HOST:-127.0.0.1}", "${DESK_HOST:-127.0.0.1}"]

agents:
  stock:
    topics: [tickets]
    start: latest
    event_id: /id
    instructions: Find out how many of the item the customer can buy now, and reply on the ticket.
    model:
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL:-https://api.openai.com/v1}
      api_key: ${MODEL_KEY:-none}
    tools: [stock, reply]
    fallback:
      tool: reply
      arguments: {text: message}

tools:
  stock:
    description: How many of an item can be sold now.
    effect: read
    http: GET ${ERP_URL:-http://127.0.0.1:8001}/warehouses/{warehouse}/stock/{sku}
    parameters: {type: object, required: [sku], properties: {sku: {type: string}}}
    bind: {warehouse: event.warehouse}
    contract:
      message: The system answered, but the quantity could not be confirmed.
      schema:
        type: object
        required: [status, sku, warehouse, unit, asOf]
        properties:
          status: {const: ok}
          sku: {type: string}
          asOf: {type: string, format: date-time}
          restockDate: {type: string, format: date, nullable: true}
      fields:
        sku: /sku
        restock_date: {path: /restockDate, null_means: no delivery is planned}
      rules:
        - reply.sku == arguments.sku
        - reply.warehouse == event.warehouse
        - reply.unit == "piece"
        - {name: fresh, holds: 'now - timestamp(reply.asOf) < duration("15m")'}
      errors:
        - {name: no_such_item, status: 404}
        - {name: item_locked, when: reply.error.code == "LOCKED"}
      versions:
        - name: "1"
          detect: {header: X-Api-Version, equals: "1"}
          schema: {properties: {availableQty: {type: integer, minimum: 0}}}
          fields: {available: /availableQty}
        - name: "2"
          detect: {header: X-Api-Version, equals: "2"}
          schema: {properties: {availableQuantity: {type: integer, minimum: 0}}}
          fields: {available: /availableQuantity}
  reply:
    description: Reply to the customer.
    effect: write
    http: POST ${DESK_URL:-http://127.0.0.1:8002}/tickets/{ticket}/replies
    parameters: {type: object, required: [text], properties: {text: {type: string}}}
    bind: {ticket: event.ticket}
    idempotent: true
    approval: never
    contract:
      fields: {id: /id}
