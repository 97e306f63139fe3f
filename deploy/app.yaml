# The sample app of the image: the one that `stepline init` writes, with a webhook.
webhooks:
  tickets:
    topic: tickets
    verify: {bearer: "${WEBHOOK_TOKEN}"}
    key: event.ticket

agents:
  support:
    topics: [tickets]
    start: earliest
    event_id: /id
    handler: support:handle
    tools: [order_status, reply]

tools:
  order_status: {effect: read, python: "support:order_status"}
  reply: {effect: write, python: "support:reply"}  # Each reply waits in the console's inbox.
