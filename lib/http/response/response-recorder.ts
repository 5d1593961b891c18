import type { ServerResponse } from 'node:http';
import type { Readable } from 'node:stream';
import { isGone } from './connection.js';
import { statusOf } from './detach.js';
import { frozenHeaders, headersInArguments, isSendable, statusMessageOf } from './head.js';
import type { Recording } from './recording.js';

type Send = (...args: unknown[]) => unknown;
type Senders = Record<'writeHead' | 'flushHeaders' | 'write' | 'end' | 'setHeader', Send>;

const RECORDER = Symbol('idempotency recorder');
type Recorded = ServerResponse & { [RECORDER]: ResponseRecorder };

/** Shared getters, since a closure for each response would slow every access to it. */
const SHADOWS = {
  headersSent: {
    configurable: true,
    get(this: Recorded): unknown {
      return (
        this[RECORDER].isHolding ||
        Reflect.get(Object.getPrototypeOf(this) as object, 'headersSent', this)
      );
    },
  },
  writableEnded: {
    configurable: true,
    get(this: Recorded): unknown {
      return (
        this[RECORDER].isHoldingEnd ||
        Reflect.get(Object.getPrototypeOf(this) as object, 'writableEnded', this)
      );
    },
  },
};

/**
 * Copies what is written to Node's response, and holds back the bytes that would finish it until
 * the store has answered. It wraps last, so it sees a body before `compression` does.
 */
export class ResponseRecorder {
  isHoldingEnd = false;
  /** Set where the framework's own hook is recording instead. */
  isBypassed = false;
  private held?: (() => unknown)[];
  private readonly sources: Readable[] = [];
  private readonly original: Senders;

  constructor(
    private readonly raw: ServerResponse,
    private readonly recording: Recording,
    private readonly isDirect: boolean,
  ) {
    const senders = raw as unknown as Senders;
    const { writeHead, flushHeaders, write, end, setHeader } = senders;
    this.original = { writeHead, flushHeaders, write, end, setHeader };
    (raw as Recorded)[RECORDER] = this;
    // Not arrow functions: V8 puts one that is assigned to a property in its old generation, which
    // would keep the whole request alive until a full garbage collection.
    senders.writeHead = this.writeHead.bind(this);
    senders.flushHeaders = this.flushHeaders.bind(this);
    senders.write = this.write.bind(this);
    senders.end = this.end.bind(this);
    senders.setHeader = this.setHeader.bind(this);
    raw.on('pipe', (source) => this.sources.push(source));
  }

  get isHolding(): boolean {
    return this.held !== undefined;
  }

  /** Node stops piping at a hang-up, so a response that was being piped will never end. */
  onClose(): void {
    const isCut = this.sources.some((source) => !source.readableEnded);
    if (!this.isBypassed && isCut && this.recording.isActive) void this.recording.end(false);
  }

  /**
   * Ends the recording, and runs `send` once the store has answered. Meanwhile the response looks
   * sent, or a handler that answers and then throws would have an error written over its answer.
   */
  hold(isWhole: boolean, isEnd: boolean, send: () => unknown, drop?: () => void): void {
    const { raw, recording } = this;
    const held = (this.held = [send]);
    const { statusCode } = raw;
    this.isHoldingEnd = isEnd;
    Object.defineProperty(raw, 'headersSent', SHADOWS.headersSent);
    Object.defineProperty(raw, 'writableEnded', SHADOWS.writableEnded);
    recording
      .end(isWhole)
      .then((mayBeSent) => {
        this.held = undefined;
        this.isHoldingEnd = false;
        raw.statusCode = statusCode;
        if (mayBeSent) return held.forEach((call) => call());
        drop?.();
        recording.listener.onDropped();
      })
      // If Node throws at a call that was held, there is no writer left to catch the error.
      .catch((error: Error) => raw.destroy(error));
  }

  private setHeader(...args: unknown[]): unknown {
    return this.held ? this.raw : this.original.setHeader.apply(this.raw, args);
  }

  private writeHead(...args: unknown[]): unknown {
    if (this.held) return this.raw;
    this.begin(args);
    return this.original.writeHead.apply(this.raw, args);
  }

  private flushHeaders(): unknown {
    if (this.held) return undefined;
    // With no body to come, the headers alone would finish the response.
    if (this.begin() && this.recording.looksComplete) return undefined;
    return this.original.flushHeaders.call(this.raw);
  }

  private write(...args: unknown[]): unknown {
    const { raw, recording, original } = this;
    if (this.held) return this.accept(args, !this.isHoldingEnd);
    if (!this.begin() || !isChunk(args[0])) return original.write.apply(raw, args);

    recording.add(args[0], encodingIn(args));
    if (recording.looksComplete) {
      this.hold(true, false, () => undefined);
      return this.accept(args, true);
    }
    if (recording.isOverLimit) return original.write.apply(raw, args);
    // The rest is wanted for the retry, so the writer does not wait for a client that is slow or gone.
    if (isGone(raw)) return this.accept(args, false);
    return original.write.apply(raw, args) || recording.readsAhead;
  }

  /** Calls back at once, since a writer may wait for that before it calls `end`. */
  private accept([chunk, ...rest]: unknown[], isToBeSent: boolean): true {
    if (isToBeSent && isChunk(chunk)) {
      const copy = typeof chunk === 'string' ? chunk : Buffer.from(chunk);
      this.held?.push(() => this.original.write.call(this.raw, copy, encodingIn([chunk, ...rest])));
    }
    const callback = rest.find((arg) => typeof arg === 'function');
    if (callback) process.nextTick(callback);
    return true;
  }

  private end(...args: unknown[]): unknown {
    const [chunk] = args;
    const send = (): void => {
      this.original.end.apply(this.raw, args);
      this.recording.listener.onSent();
    };
    if (this.held) {
      if (!this.isHoldingEnd) this.held.push(send);
      this.isHoldingEnd = true;
    } else if (chunk && typeof chunk !== 'function' && !isChunk(chunk)) {
      // This is no valid chunk. Node throws, and the error must reach the writer.
      send();
    } else if (this.begin()) {
      if (isChunk(chunk)) this.recording.add(chunk, encodingIn(args));
      // Before Nest 12, a file whose source fails ends like any other.
      this.hold(!this.sources.some((source) => source.errored), true, send);
    } else {
      send();
    }
    return this.raw;
  }

  /** Whether what is written now belongs in the recording. */
  private begin(writeHeadArgs?: unknown[]): boolean {
    if (this.isBypassed) return false;
    if (!this.recording.head) {
      const [code = statusOf(this.raw), reason] = writeHeadArgs ?? [];
      const status = Number(code);
      const given = writeHeadArgs ? headersInArguments(writeHeadArgs) : {};
      const message = typeof reason === 'string' ? reason : statusMessageOf(this.raw);
      if (!isSendable(status, message, given)) return false;
      const headers = Object.assign(frozenHeaders(this.raw.getHeaders()), given);
      this.recording.begin({ status, headers }, { direct: this.isDirect });
    }
    return this.recording.isActive;
  }
}

function isChunk(value: unknown): value is string | Uint8Array {
  return typeof value === 'string' || ArrayBuffer.isView(value);
}

function encodingIn([, encoding]: unknown[]): BufferEncoding | undefined {
  return typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined;
}
