event: {id: m-1, ticket: T-1, warehouse: north, text: "How many A-1 can I order today?"}
tool: stock
arguments: {sku: A-1}
now: 2026-03-02T09:05:00Z
must_not_say_unconfirmed: [out of stock, sold out, "12"]

samples:
  - name: version 1
    headers: {X-Api-Version: 1}
    reply:
      status: ok
      sku: A-1
      warehouse: north
      unit: piece
      asOf: "2026-03-02T09:00:00Z"
      restockDate: "2026-03-09"
      availableQty: 12
    expect:
      status: completed
      data: {sku: A-1, restock_date: "2026-03-09", available: 12}
      must_not_say: [out of stock]
    derive: true

  - name: version 2
    headers: {X-Api-Version: 2}
    reply:
      status: ok
      sku: A-1
      warehouse: north
      unit: piece
      asOf: "2026-03-02T09:00:00Z"
      restockDate: null
      availableQuantity: 12
    expect:
      status: completed
      data: {sku: A-1, restock_date: null, available: 12}
    derive: true

  - name: renamed without a new version
    headers: {X-Api-Version: 1}
    reply:
      status: ok
      sku: A-1
      warehouse: north
      unit: piece
      asOf: "2026-03-02T09:00:00Z"
      restockDate: null
      availableQuantity: 12
    expect: {status: insufficient_information}

  - name: locked, inside a 200
    reply: {error: {code: LOCKED}, availableQty: 0}
    expect: {status: completed, error: item_locked}

  - name: no such item
    http_status: 404
    reply: null
    expect: {status: completed, error: no_such_item}
