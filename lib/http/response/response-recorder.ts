import type { ServerResponse } from 'node:http';
import type { Readable } from 'node:stream';
import { isGone } from './connection.js';
import { handlerStatus } from './detach.js';
import { snapshotHeaders, headersInArguments, isSendable, readStatusMessage } from './head.js';
import type { ResponseCapture } from './response-capture.js';

type Send = (...args: unknown[]) => unknown;
type Senders = Record<'writeHead' | 'flushHeaders' | 'write' | 'end' | 'setHeader', Send>;

const RECORDER = Symbol('idempotency recorder');
type HeldResponse = ServerResponse & { [RECORDER]: ResponseRecorder };

// All responses share these getters, since a closure for each would slow every access to the response.
const HEADERS_SENT = overrideGetter('headersSent', (recorder) => recorder.isHolding);
const WRITABLE_ENDED = overrideGetter('writableEnded', (recorder) => recorder.isHoldingEnd);

/** Node's getter of this name, but true whenever `isForced` is. */
function overrideGetter(
  name: string,
  isForced: (recorder: ResponseRecorder) => boolean,
): PropertyDescriptor {
  return {
    configurable: true,
    get(this: HeldResponse): unknown {
      return (
        isForced(this[RECORDER]) || Reflect.get(Object.getPrototypeOf(this) as object, name, this)
      );
    },
  };
}

/**
 * Copies what is written to Node's response, and holds back the bytes that would finish it until
 * the store has answered. It wraps last, so it sees a body before `compression` does.
 */
export class ResponseRecorder {
  isHoldingEnd = false;
  /** Set where the framework's own hook fills the capture instead. */
  isBypassed = false;
  /** The calls that wait for the store, while any do. */
  private held?: (() => unknown)[];
  /** The streams that are piped into the response. */
  private readonly sources: Readable[] = [];
  private readonly original: Senders;

  constructor(
    private readonly raw: ServerResponse,
    private readonly capture: ResponseCapture,
    /** Whether what is written here has bypassed Fastify's hooks. */
    private readonly isDirect: boolean,
  ) {
    const senders = raw as unknown as Senders;
    const { writeHead, flushHeaders, write, end, setHeader } = senders;
    this.original = { writeHead, flushHeaders, write, end, setHeader };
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

  noteHangUp(): void {
    const { capture } = this;
    capture.noteHangUp();
    // Node stops piping at a hang-up, so a response that was being piped will never end.
    const isCut = !this.isBypassed && this.sources.some((source) => !source.readableEnded);
    if (isCut && capture.isActive) void capture.end({ isBroken: true });
    // A writer that waits for room would wait for good.
    if (capture.isActive && !capture.isOverLimit) this.raw.emit('drain');
  }

  /** Ends the capture, and calls `send` to end the response once the store has answered. */
  holdEnd(send: () => unknown, { isBroken = false } = {}): void {
    this.isHoldingEnd = true;
    this.hold([send], isBroken);
  }

  private hold(held: (() => unknown)[], isBroken = false): void {
    const { raw, capture } = this;
    const { statusCode } = raw;
    this.held = held;
    // It must look sent, or a handler that answers and then throws would have an error written over its answer.
    (raw as HeldResponse)[RECORDER] = this;
    Object.defineProperty(raw, 'headersSent', HEADERS_SENT);
    Object.defineProperty(raw, 'writableEnded', WRITABLE_ENDED);
    capture
      .end({ isBroken })
      .then((mayBeSent) => {
        this.held = undefined;
        this.isHoldingEnd = false;
        raw.statusCode = statusCode;
        if (mayBeSent) held.forEach((call) => call());
        else capture.listener.onDropped();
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
    if (this.begin() && this.capture.looksComplete) return undefined;
    return this.original.flushHeaders.call(this.raw);
  }

  private write(...args: unknown[]): unknown {
    const { raw, capture, original } = this;
    if (this.held) return this.accept(args, !this.isHoldingEnd);
    if (!this.begin() || !isChunk(args[0])) return original.write.apply(raw, args);

    capture.add(args[0], encodingIn(args));
    if (capture.looksComplete) {
      this.hold([]);
      return this.accept(args, true);
    }
    if (capture.isOverLimit) return original.write.apply(raw, args);
    // The rest is wanted for the retry, so the writer does not wait for a client that is slow or gone.
    if (isGone(raw)) return this.accept(args, false);
    return original.write.apply(raw, args) || capture.readsAhead;
  }

  /** Takes a write that does not go to Node now. It calls back at once, since a writer may wait for that before it calls `end`. */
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
      this.capture.listener.onSent();
    };
    if (this.held) {
      if (!this.isHoldingEnd) this.held.push(send);
      this.isHoldingEnd = true;
    } else if (chunk && typeof chunk !== 'function' && !isChunk(chunk)) {
      // This is no valid chunk. Node throws, and the error must reach the writer.
      send();
    } else if (this.begin()) {
      if (isChunk(chunk)) this.capture.add(chunk, encodingIn(args));
      // Before Nest 12, a file whose source fails ends like any other.
      this.holdEnd(send, { isBroken: this.sources.some((source) => source.errored) });
    } else {
      send();
    }
    return this.raw;
  }

  /** Whether what is written now belongs in the capture. */
  private begin(writeHeadArgs?: unknown[]): boolean {
    if (this.isBypassed) return false;
    if (!this.capture.head) {
      const [code = handlerStatus(this.raw), reason] = writeHeadArgs ?? [];
      const status = Number(code);
      const given = writeHeadArgs ? headersInArguments(writeHeadArgs) : {};
      const message = typeof reason === 'string' ? reason : readStatusMessage(this.raw);
      if (!isSendable(status, message, given)) return false;
      const headers = Object.assign(snapshotHeaders(this.raw.getHeaders()), given);
      this.capture.begin({ status, headers }, { direct: this.isDirect });
    }
    return this.capture.isActive;
  }
}

function isChunk(value: unknown): value is string | Uint8Array {
  return typeof value === 'string' || ArrayBuffer.isView(value);
}

function encodingIn([, encoding]: unknown[]): BufferEncoding | undefined {
  return typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined;
}
