import { request, type Agent, type OutgoingHttpHeaders } from 'node:http';
import { Answer } from '../support/client.js';
import { LOOPBACK } from '../support/servers/process.js';

export interface Request {
  path: string;
  key: string;
  headers?: OutgoingHttpHeaders;
  body: object;
  /** For how many milliseconds the client stops reading a successful response. */
  stall?: number;
}

/** Not the tests' `send`, whose abort signal and Blob cost too much for a million requests. */
export function post(
  port: number,
  { path, key, headers, body, stall }: Request,
  agent: Agent,
  patience: number,
): Promise<Answer | 'broken' | 'given up'> {
  return new Promise((resolve) => {
    const outgoing = request({
      host: LOOPBACK,
      port,
      path,
      method: 'POST',
      headers: { 'Idempotency-Key': key, 'content-type': 'application/json', ...headers },
      agent,
    });
    const timer = setTimeout(() => {
      resolve('given up');
      outgoing.destroy();
    }, patience);
    const end = (ending: Answer | 'broken') => {
      clearTimeout(timer);
      resolve(ending);
    };

    outgoing.on('error', () => end('broken'));
    outgoing.on('response', (response) => {
      const chunks: Buffer[] = [];
      response
        .on('data', (chunk: Buffer) => chunks.push(chunk))
        .on('error', () => end('broken'))
        .on('end', () => end(new Answer(response, Buffer.concat(chunks))));
      if (stall && response.statusCode === 201) {
        response.pause();
        setTimeout(() => response.resume(), stall);
      }
    });
    outgoing.end(JSON.stringify(body));
  });
}
