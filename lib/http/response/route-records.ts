import type { OutgoingHttpHeaders } from 'node:http';
import type { HttpException } from '@nestjs/common';
import type { Call } from '../../core/engine/call.js';
import type { IdempotencyRecord, ResponseRecord } from '../../core/engine/record.js';
import type { Handler } from '../../core/identity/selectors.js';
import { headSince, type LiveHead } from './head.js';
import type { Recording } from './recording.js';

/** Makes a route's records. Each has the headers that were set from the interceptor onward. */
export class RouteRecords {
  constructor(
    private readonly handler: Handler,
    private readonly call: Call,
    private readonly earlierHeaders: OutgoingHttpHeaders,
  ) {}

  ofResponse(recording: Recording, threw: boolean): ResponseRecord {
    const head = headSince(this.earlierHeaders, recording.head as LiveHead);
    const { direct, text } = recording.layer ?? {};
    return { kind: 'response', head, body: recording.body(), threw, direct, text };
  }

  ofValue(value: unknown, head: LiveHead): IdempotencyRecord {
    const { runtime, settings } = this.handler;
    return this.withHead(runtime.executor.values.toRecord(this.call, value, settings.type), head);
  }

  /** Throws, where `ofValue` would settle for "done, result not kept". */
  ofValueOrThrow(value: unknown, head: LiveHead): IdempotencyRecord {
    const { runtime, settings } = this.handler;
    return this.withHead(runtime.executor.values.encode(this.call, value, settings.type), head);
  }

  ofException(exception: HttpException, { headers }: LiveHead): IdempotencyRecord {
    const record = this.handler.runtime.executor.values.toRecord(
      this.call,
      exception.getResponse(),
    );
    return this.withHead(record, { status: exception.getStatus(), headers }, true);
  }

  private withHead(record: IdempotencyRecord, head: LiveHead, threw = false): IdempotencyRecord {
    return record.kind === 'value'
      ? { ...record, head: headSince(this.earlierHeaders, head), threw }
      : record;
  }
}
