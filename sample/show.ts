export interface Shown {
  status: number;
  replayed: boolean;
  body: string;
}

export async function placeOrder(url: string, key: string, item: string): Promise<Response> {
  return fetch(`${url}/orders`, {
    method: 'POST',
    headers: { 'Content-Type': 'application/json', 'Idempotency-Key': key },
    body: JSON.stringify({ item }),
  });
}

export async function countRuns(url: string): Promise<number> {
  return ((await (await fetch(`${url}/orders/runs`)).json()) as { runs: number }).runs;
}

/** Prints a response as it came. */
export async function show(title: string, response: Response): Promise<Shown> {
  const { status, statusText, headers } = response;
  const body = await response.text();
  const lines = ['content-type', 'idempotency-replayed', 'retry-after']
    .filter((name) => headers.has(name))
    .map((name) => `${name}: ${headers.get(name)}`);
  console.log([`\n${title}`, `${status} ${statusText}`, ...lines, body].join('\n  '));
  return { status, replayed: headers.has('idempotency-replayed'), body };
}
