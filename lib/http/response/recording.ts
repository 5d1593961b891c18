import type { ResponseRecord } from '../../engine/record.js';
import { isBodiless, type LiveHead } from './head.js';

/** Where and in what form a response was captured, which is how it is replayed. */
export type Layer = Pick<ResponseRecord, 'direct' | 'text'>;

/** Who is told what becomes of a response. */
export interface RecordingListener {
  /** Its head is fixed. Returns false if the response is not to be recorded or held. */
  onBegin(head: LiveHead): boolean;
  onProgress(): void;
  /** Its last bytes are held until this settles, and dropped if it resolves to false. */
  onEnd(): Promise<boolean>;
  /** It has been handed to Node, whoever wrote it. */
  onSent(): void;
  /** It was held and dropped, and the client still needs an answer. */
  onDropped(): void;
}

const NOBODY: RecordingListener = {
  onBegin: () => false,
  onProgress: () => undefined,
  onEnd: () => Promise.resolve(true),
  onSent: () => undefined,
  onDropped: () => undefined,
};

/** A source that is in memory gives all its chunks in one turn of the event loop, unless it is made to wait. */
const CHUNKS_AHEAD = 1000;

/** A copy of a response as it goes out, up to a size limit. */
export class Recording {
  head?: LiveHead;
  layer?: Layer;
  /** False before it begins, once it has ended, and if the listener has no use for it. */
  isActive = false;
  /** It has ended unbroken, and within the limit. */
  isWhole = false;
  private chunks: Buffer[] = [];
  private size = 0;
  private declaredSize = NaN;
  private sizeAtHangUp?: number;

  constructor(
    readonly limit: number,
    public listener: RecordingListener,
  ) {}

  begin(head: LiveHead, layer: Layer): void {
    if (this.head) return;
    this.head = head;
    this.layer = layer;
    this.declaredSize = isBodiless(head.status) ? 0 : Number(head.headers['content-length']);
    this.isActive = this.listener.onBegin(head);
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

  add(chunk: string | Uint8Array, encoding?: BufferEncoding): void {
    this.size += Buffer.byteLength(chunk, encoding);
    // Copied, since a writer may reuse its buffer.
    if (this.isOverLimit) this.chunks = [];
    else {
      this.chunks.push(
        typeof chunk === 'string' ? Buffer.from(chunk, encoding) : Buffer.from(chunk),
      );
    }
    this.listener.onProgress();
  }

  noteHangUp(): void {
    if (this.isActive) this.sizeAtHangUp = this.size;
  }

  end(isWhole: boolean): Promise<boolean> {
    this.isActive = false;
    // With no declared length, a writer that fell silent at a hang-up has probably stopped early.
    const isShort = Number.isNaN(this.declaredSize)
      ? this.size === this.sizeAtHangUp
      : !this.looksComplete;
    this.isWhole = isWhole && !this.isOverLimit && !isShort;
    return this.listener.onEnd();
  }

  stop(): void {
    this.chunks = [];
    this.listener = NOBODY;
  }

  body(): Buffer {
    const { chunks } = this;
    return chunks.length === 1 && chunks[0] ? chunks[0] : Buffer.concat(chunks);
  }
}
