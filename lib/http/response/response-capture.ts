import type { OutgoingHttpHeaders } from 'node:http';
import type { IdempotencyRecord, ResponseRecord } from '../../engine/record.js';
import { mentionsTryAgain } from '../../errors.js';
import { statusOf } from './detach.js';
import { headSince, type LiveHead } from './head.js';
import { Recording, type RecordingListener } from './recording.js';
import type { ResponseAdapter } from './response-adapter.js';
import type { ResponseRecorder } from './response-recorder.js';

/** All that a claimed request writes to its response. Records get the headers set since `earlierHeaders`. */
export class ResponseCapture {
  /** What is written to the client's response. */
  readonly sent: Recording;
  /** The same, until `detach`. After that, what is written to the scratch response. */
  current: Recording;
  private recorder: ResponseRecorder;
  /** The head as the handler left it, before a filter or a timeout wrote over it. */
  private handlerHead: LiveHead;

  constructor(
    private readonly response: ResponseAdapter,
    private readonly earlierHeaders: OutgoingHttpHeaders,
    private readonly limit: number,
    listener: RecordingListener,
  ) {
    this.handlerHead = { status: response.raw.statusCode, headers: earlierHeaders };
    this.sent = this.current = new Recording(limit, listener);
    this.recorder = response.capture(this.current);
  }

  /** Notes the status and the headers as the handler's, unless a response has begun. Gives that status. */
  noteHandlerHead(): number {
    if (!this.current.head) {
      this.handlerHead = { status: statusOf(this.response.raw), headers: this.response.headers() };
    }
    return this.handlerHead.status;
  }

  /** The client has been answered. The handler goes on with a scratch response, which is recorded too. */
  detach(): void {
    this.response.detach(this.handlerHead);
    this.current = new Recording(this.limit, this.sent.listener);
    this.recorder = this.response.capture(this.current);
  }

  noteHangUp(): void {
    const { current } = this;
    current.noteHangUp();
    this.recorder.onClose();
    // A writer that waits for room would wait for good.
    if (current.isActive && !current.isOverLimit) this.response.raw.emit('drain');
  }

  /** Drops the copy of the response, and tells the listener no more. */
  stop(): void {
    this.sent.stop();
    this.current.stop();
  }

  /** Whether a failure asks for a retry: by its header, or by passing on a retryable refusal of another service. */
  saysTryAgain(): boolean {
    const { headers } = this.current.head ?? this.handlerHead;
    return 'retry-after' in headers || mentionsTryAgain(this.current.body().toString());
  }

  responseRecord(threw: boolean): ResponseRecord {
    const { current } = this;
    const head = headSince(this.earlierHeaders, current.head as LiveHead);
    const { direct, text } = current.layer ?? {};
    return { kind: 'response', head, body: current.body(), threw, direct, text };
  }

  /** Adds the handler's head to a value. With `errorStatus`, the value is the body of a thrown error. */
  withHead(record: IdempotencyRecord, errorStatus?: number): IdempotencyRecord {
    if (record.kind !== 'value') return record;
    const { status, headers } = this.handlerHead;
    const head = headSince(this.earlierHeaders, { status: errorStatus ?? status, headers });
    return { ...record, head, threw: errorStatus !== undefined };
  }
}
