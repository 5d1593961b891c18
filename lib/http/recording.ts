import { isBodiless, type LiveHead } from './head.js';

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

/** A copy of a response as it goes out, up to a size limit. */
export class Recording {
  head?: LiveHead;
  /** Written to Node's response, past the framework's own hooks. */
  direct = false;
  /** False before it begins, once it has ended, and if the listener has no use for it. */
  isActive = false;
  /** It has ended unbroken, and within the limit. */
  isWhole = false;
  private chunks: Buffer[] = [];
  private size = 0;
  private declaredSize = NaN;

  constructor(
    private readonly limit: number,
    readonly listener: RecordingListener,
  ) {}

  begin(head: LiveHead, direct: boolean): void {
    if (this.head) return;
    this.head = head;
    this.direct = direct;
    this.declaredSize = isBodiless(head.status) ? 0 : Number(head.headers['content-length']);
    this.isActive = this.listener.onBegin(head);
  }

  /** Whether the client would take what has been added so far for the whole response. */
  get looksComplete(): boolean {
    return this.size >= this.declaredSize;
  }

  get isOverLimit(): boolean {
    return this.size > this.limit;
  }

  add(chunk: string | Uint8Array, encoding?: BufferEncoding): void {
    this.size += Buffer.byteLength(chunk, encoding);
    // Copied, since a writer may reuse its buffer.
    if (this.isOverLimit) this.chunks = [];
    else
      this.chunks.push(
        typeof chunk === 'string' ? Buffer.from(chunk, encoding) : Buffer.from(chunk),
      );
    this.listener.onProgress();
  }

  end(isWhole: boolean): Promise<boolean> {
    this.isActive = false;
    this.isWhole = isWhole && !this.isOverLimit && !(this.size < this.declaredSize);
    return this.listener.onEnd();
  }

  body(): Buffer {
    const { chunks } = this;
    return chunks.length === 1 && chunks[0] ? chunks[0] : Buffer.concat(chunks);
  }
}
