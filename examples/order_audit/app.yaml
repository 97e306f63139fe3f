# Gives every order exactly one verdict, however many there are, in a window of 4,000 tokens.
allowed_hosts: ["${ERP_HOST:-127.0.0.1}"]

agents:
  audit:
    topics: [audit-requests]
    event_id: /id
    instructions: >-
      Fetch the orders. One is overpaid if `paid` is above `total`, underpaid if it is below,
      and otherwise fine. End with how many there are of each.
    model:
      name: openai:${MODEL_NAME:-default}
      api: ${MODEL_API:-chat}
      base_url: ${MODEL_URL}
      api_key: ${MODEL_KEY:-none}
      context_tokens: 4000
    tools: [orders]
    verdict_schema: {enum: [fine, overpaid, underpaid]}

tools:
  orders:
    description: Every order of the month that is to be audited.
    effect: read
    http: GET ${ERP_URL}/orders
    bind: {month: event.month}
    records: {items: /items, id: /id, total: /total, next: {cursor: /next, parameter: cursor}}
    contract:
      schema: {properties: {total: {type: number}, paid: {type: number}}}
      fields: {id: /id, total: /total, paid: /paid}
