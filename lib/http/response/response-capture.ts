import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { IdempotencyRecord, ResponseRecord } from '../../engine/record.js';
import { mentionsTryAgain } from '../../errors.js';
import { isResponseToRecord, type LifecycleState } from '../lifecycle.js';
import type { ResponseFacts } from '../outcome.js';
import { handlerStatus } from './detach.js';
import { headToStore, isBodiless, type LiveHead } from './head.js';

/** Where and in what form a response was captured, which is how it is replayed. */
type CaptureLayer = Pick<ResponseRecord, 'direct' | 'text'>;

/** Who is told what becomes of a response. */
export interface ResponseListener {
  /** Its head is fixed. Returns false if the response is not to be copied or held back. */
  onBegin(status: number): boolean;
  /** A chunk has been written. */
  onProgress(): void;
  /** Its last bytes are held back until this settles, and dropped if it resolves to false. */
  onEnd(status: number): Promise<boolean>;
  /** It has been handed to Node, whoever wrote it. */
  onSent(): void;
  /** It was held back and dropped, and the client still needs an answer. */
  onDropped(): void;
}

const NOBODY: ResponseListener = {
  onBegin: () => false,
  onProgress: () => undefined,
  onEnd: () => Promise.resolve(true),
  onSent: () => undefined,
  onDropped: () => undefined,
};

/** A source that is in memory gives all its chunks in one turn of the event loop, unless it is made to wait. */
const CHUNKS_AHEAD = 1000;

/** A copy of a response as it goes out, up to a size limit. A `ResponseRecorder` or Fastify's hook fills it. */
export class ResponseCapture {
  /** Set once the response has begun. */
  head?: LiveHead;
  /** The head as the handler left it, before a filter or a timeout wrote over it. */
  handlerHead: LiveHead;
  /** False before the response begins, once it has ended, and if the listener has no use for it. */
  isActive = false;
  private layer?: CaptureLayer;
  private chunks: Buffer[] = [];
  private size = 0;
  private declaredSize = NaN;
  private sizeAtHangUp?: number;
  private isWhole = false;
  /** What the client was sent, if this is the copy of a scratch response. */
  private earlyStatus?: number;

  constructor(
    private readonly response: { readonly raw: ServerResponse; headers(): OutgoingHttpHeaders },
    private readonly earlierHeaders: OutgoingHttpHeaders,
    readonly limit: number,
    public listener: ResponseListener,
  ) {
    this.handlerHead = { status: response.raw.statusCode, headers: earlierHeaders };
  }

  /** Notes the status and the headers as the handler's, unless a response has begun. Gives the handler's status. */
  noteHandlerHead(): number {
    const { response } = this;
    if (!this.head) {
      this.handlerHead = { status: handlerStatus(response.raw), headers: response.headers() };
    }
    return this.handlerHead.status;
  }

  begin(head: LiveHead, layer: CaptureLayer): void {
    this.head = head;
    this.layer = layer;
    this.declaredSize = isBodiless(head.status) ? 0 : Number(head.headers['content-length']);
    this.isActive = this.listener.onBegin(head.status);
  }

  add(chunk: string | Uint8Array, encoding?: BufferEncoding): void {
    this.size += Buffer.byteLength(chunk, encoding);
    if (this.isOverLimit) this.chunks = [];
    else if (typeof chunk === 'string') this.chunks.push(Buffer.from(chunk, encoding));
    // Copied, since a writer may reuse its buffer.
    else this.chunks.push(Buffer.from(chunk));
    this.listener.onProgress();
  }

  noteHangUp(): void {
    if (this.isActive) this.sizeAtHangUp = this.size;
  }

  /** Resolves to whether the last bytes may be sent. */
  end({ isBroken = false } = {}): Promise<boolean> {
    this.isActive = false;
    // With no declared length, a writer that fell silent at a hang-up has probably stopped early.
    const isShort = Number.isNaN(this.declaredSize)
      ? this.size === this.sizeAtHangUp
      : !this.looksComplete;
    this.isWhole = !isBroken && !this.isOverLimit && !isShort;
    return this.listener.onEnd((this.head as LiveHead).status);
  }

  /** An empty copy, for what the handler goes on to write after this response has been sent. */
  startOver(): ResponseCapture {
    const next = new ResponseCapture(this.response, this.earlierHeaders, this.limit, this.listener);
    next.handlerHead = this.handlerHead;
    next.earlyStatus = this.head?.status;
    return next;
  }

  /** Node's response stays in memory until a full garbage collection. This lets the rest of the request go sooner. */
  dispose(): void {
    this.chunks = [];
    this.listener = NOBODY;
  }

  /** Whether the client would take what has been added so far for the whole response. */
  get looksComplete(): boolean {
    return this.size >= this.declaredSize;
  }

  get isDeclaredOverLimit(): boolean {
    return this.declaredSize > this.limit;
  }

  get isOverLimit(): boolean {
    return this.size > this.limit || this.isDeclaredOverLimit;
  }

  /** Whether the next chunk may be read without waiting. */
  get readsAhead(): boolean {
    return this.chunks.length < CHUNKS_AHEAD;
  }

  /** Whether a failure asks for a retry: by its header, or by passing on a retryable refusal of another service. */
  saysTryAgain(): boolean {
    const { headers } = this.head ?? this.handlerHead;
    return 'retry-after' in headers || mentionsTryAgain(Buffer.concat(this.chunks).toString());
  }

  /** What `decideOutcome` needs to know: of this response, or else of one that the handler sent early. */
  describe(state: LifecycleState): ResponseFacts | undefined {
    const { head, isWhole, earlyStatus } = this;
    if (head && isResponseToRecord(state)) {
      return {
        status: head.status,
        isWhole,
        byHandler: state.author === 'handler',
        isEarly: false,
      };
    }
    if (earlyStatus === undefined || state.sentEarlyBy !== 'handler') return undefined;
    return { status: earlyStatus, isWhole: false, byHandler: true, isEarly: true };
  }

  /** `threw` if an exception filter wrote the response. */
  toRecord({ threw }: { threw: boolean }): ResponseRecord {
    const head = headToStore(this.earlierHeaders, this.head as LiveHead);
    const { direct, text } = this.layer ?? {};
    const body = this.chunks.length === 1 ? (this.chunks[0] as Buffer) : Buffer.concat(this.chunks);
    return { kind: 'response', head, body, threw, direct, text };
  }

  /** Adds the handler's head to a value. With `errorStatus`, the value is the body of a thrown error. */
  withHandlerHead(record: IdempotencyRecord, errorStatus?: number): IdempotencyRecord {
    if (record.kind !== 'value') return record;
    const { status, headers } = this.handlerHead;
    const head = headToStore(this.earlierHeaders, { status: errorStatus ?? status, headers });
    return { ...record, head, threw: errorStatus !== undefined };
  }
}
