// Raw sockets, since Node's HTTP client takes more CPU for a request than the servers that it would measure.
import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { LOOPBACK } from '../test/support/servers/process.js';
import { ORDER } from './subject.js';

export const REQUEST_BODY = '{"item":"book","quantity":1,"note":"for the benchmark"}';
const RESPONSE_BODY = JSON.stringify(ORDER);
const READ_BUFFER = Buffer.alloc(2 ** 16);

/** Open connections to one server, each with one request in flight. */
export class Load {
  private readonly sockets: Socket[];
  private onResponse?: (socket: Socket) => void;
  private onFailure?: (error: Error) => void;

  constructor(port: number, connections: number) {
    this.sockets = Array.from({ length: connections }, () => this.open(port));
  }

  /** Sends `count` requests, and rejects unless each is answered with the order. */
  send(path: string, count: number, nextKey: () => string): Promise<void> {
    const head = `POST ${path} HTTP/1.1\r\nHost: ${LOOPBACK}\r\nContent-Type: application/json\r\nContent-Length: ${REQUEST_BODY.length}`;
    let [sent, answered] = [0, 0];
    const sendNext = (socket: Socket): void => {
      if (sent++ >= count) return;
      socket.write(`${head}\r\nIdempotency-Key: ${nextKey()}\r\n\r\n${REQUEST_BODY}`, 'latin1');
    };
    return new Promise((resolve, reject) => {
      this.onFailure = reject;
      this.onResponse = (socket): void => (++answered === count ? resolve() : sendNext(socket));
      this.sockets.forEach(sendNext);
    });
  }

  async close(): Promise<void> {
    await Promise.all(this.sockets.map((socket) => once(socket.destroy(), 'close')));
  }

  private open(port: number): Socket {
    let text = '';
    const fail = (reason: string): void => this.onFailure?.(new Error(reason));
    const callback = (length: number): true => {
      text += READ_BUFFER.toString('latin1', 0, length);
      if (!text.startsWith('HTTP/1.1 201')) fail(`A request failed: ${text}`);
      else if (text.endsWith(RESPONSE_BODY)) {
        text = '';
        this.onResponse?.(socket);
      }
      return true;
    };
    const onread = { buffer: READ_BUFFER, callback };
    const socket = connect({ port, host: LOOPBACK, noDelay: true, onread, timeout: 600_000 })
      .on('error', (error) => fail(error.message))
      .on('timeout', () => fail(`No whole response came: ${text}`))
      .on('end', () => fail('The server hung up.'));
    return socket;
  }
}
