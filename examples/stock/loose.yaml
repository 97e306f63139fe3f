# A contract that looks reasonable and is not. `stepline rehearse loose.yaml` shows why.
allowed_hosts: [127.0.0.1]

agents:
  stock:
    topics: [tickets]
    instructions: Say how many of the item the customer can buy now.
    model: openai:${MODEL_NAME:-default}
    tools: [stock]

tools:
  stock:
    description: How many of an item can be sold now.
    effect: read
    http: GET http://127.0.0.1:8001/stock/{sku}
    parameters: {type: object, required: [sku], properties: {sku: {type: string}}}
    contract:
      fields:
        sku: /sku
        restock_date: {path: /restockDate, null_means: no delivery is planned}
        available: {path: /availableQty, optional: true}
