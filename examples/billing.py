"""A monthly billing run: extract, charge in 16 shards, then report.

With `raftctl dev` running: python examples/billing.py

One card is declined at first. The run fails, and a retry charges only that shard again.
"""

import raftsched

app = raftsched.App()

CUSTOMERS = range(1, 101)
declined = {42}
charges: dict[str, int] = {}  # A payment provider's books, by idempotency key.


@app.task
def extract(month: str) -> list[tuple[int, int]]:  # `month` is a parameter of the run
    """Each customer, and what they owe in cents."""
    return [(customer, 100 * customer) for customer in CUSTOMERS]


@app.task(shards=16)
def charge() -> int:
    ctx = raftsched.context()
    invoices = ctx.inputs["extract"][ctx.shard_index :: ctx.shard_count]
    for customer, cents in invoices:
        if customer in declined:
            raise raftsched.PermanentError(f"the card of customer {customer} was declined")
        # The key is the same in every attempt and retry, so nobody is charged twice.
        charges.setdefault(f"{ctx.idempotency_key}-{customer}", cents)
    return sum(cents for _, cents in invoices)


@app.task
def report(month: str) -> str:
    totals = raftsched.context().inputs["charge"]  # one for each shard
    return f"{month}: {sum(totals)} cents in {len(totals)} shards"


app.workflow(
    "billing",
    [extract.step(), charge.step(depends_on="extract"), report.step(depends_on="charge")],
)

if __name__ == "__main__":
    client = app.client
    client.put_workflows(app.workflows.values())  # A worker does this too, as it starts.
    with raftsched.Worker(app):
        run = client.run_workflow("billing", {"month": "2030-01"})
        print(client.wait(run.id, timeout=30).state)
        for shard in client.dead_letters(parent=f"{run.id}~charge"):
            print(str(shard.error).splitlines()[0])

        declined.clear()
        client.retry(run.id)
        print(client.wait(run.id, timeout=30).result["report"])
        print(f"{len(charges)} charges of {sum(charges.values())} cents")
