agents:
  # Plain code with durable steps. It needs no model, so it runs as it stands.
  support:
    topics: [tickets]
    start: earliest
    event_id: /id
    handler: support:handle
    tools: [order_status, reply]

    # To let a model decide instead, replace the handler line with these, and set OPENAI_API_KEY:
    # instructions: Look the order up, then reply on the ticket.
    # model: openai:gpt-6-luna

tools:
  order_status:
    effect: read
    python: support:order_status
  reply:
    effect: write
    python: support:reply
    approval: never  # Without this line, a person confirms every reply.
