// A @MessagePattern() or @EventPattern() handler: from Nest's interceptor to `deliver`, and back.
import type { ExecutionContext } from '@nestjs/common';
import { defer, finalize, from, mergeAll, Observable, tap, type ObservableInput } from 'rxjs';
import type { Call } from '../engine/call.js';
import { isRefusal, misuse } from '../errors.js';
import { deliver } from '../messaging/delivery.js';
import type { CallerState } from '../messaging/message.js';
import { buildMessageCall } from '../messaging/message-key.js';
import { describeMessage } from '../messaging/transports/index.js';
import { toTransportError, type RpcMessage } from '../messaging/transports/transport.js';
import type { Handler } from './discovery/handler.js';
import { takesOnlyPayload } from './internals/metadata.js';
import { wasEmitted } from './internals/rpc-servers.js';
import type { Invocation } from './invocation.js';
import { collectResults, endKeyless, type StartHandler } from './method-entry.js';

/** Runs the handler once per key, and gives the replies for the sender. */
export function handleMessage(
  invocation: Invocation,
  context: ExecutionContext,
  start: StartHandler,
): Observable<unknown> {
  const { handler } = invocation;
  const message = readMessage(context, handler.isEvent);
  if (message.isBidirectional && handler.settings.transactional) throw cannotStream(handler);
  const caller: CallerState = {
    hasStoppedWaiting: false,
    passesOnlyPayload: takesOnlyPayload(handler.member.host, handler.member.name),
    isReplayOnly: invocation.replayFoundByGuard !== undefined,
  };

  /** With `sendAtOnce`, a first run's replies go there, and do not wait until they are stored. */
  const deliverAndReply = async (
    sendAtOnce?: (reply: unknown) => void,
  ): Promise<ObservableInput<unknown>> => {
    const result = await deliver(
      handler.runtime,
      handler,
      message,
      {
        context,
        isEvent: handler.isEvent,
        mayStream: message.isAwaited,
        call: async () =>
          invocation.applyReplayCheck(await buildRpcCall(handler, context, message)),
        handle: (execution, around) =>
          collectResults(start(execution, around).pipe(tap(sendAtOnce))),
      },
      caller,
    );
    if ('execution' in result) return endKeyless(result.execution, start(result.execution));
    const isDone = result.outcome === 'settled';
    invocation.noteReplay(isDone && ('emitted' in result || !message.isAwaited));
    if ('emitted' in result) return sendAtOnce && !isDone ? [] : result.emitted;
    // The result of an earlier run is gone, but nobody waits for it.
    if (isDone && !message.isAwaited) return [undefined];

    const { outcome, error } = result;
    const exception = isRefusal(error) ? await toTransportError(message, error) : error;
    if (message.mayThrow?.(outcome) === false) return [undefined];
    // Nobody waits for an event, so an interceptor may drop one that could never be accepted.
    if (isRefusal(error) && (error.retryable || message.isAwaited)) {
      invocation.noteRefusal(exception as Error);
    }
    throw exception;
  };

  const replies = message.isBidirectional
    ? new Observable((subscriber) =>
        from(deliverAndReply((reply) => subscriber.next(reply)))
          .pipe(mergeAll())
          .subscribe(subscriber),
      )
    : defer(() => deliverAndReply()).pipe(mergeAll());
  return replies.pipe(finalize(() => (caller.hasStoppedWaiting = true)));
}

export function readMessage(context: ExecutionContext, isEvent = false): RpcMessage {
  const [payload, transportContext, call] = context.getArgs<unknown[]>();
  const isAwaited = !isEvent && !wasEmitted(transportContext);
  return describeMessage({ payload, context: transportContext, call, isAwaited });
}

/** Reduces a message to a call, or to nothing if it has no key. */
export function buildRpcCall(
  handler: Handler,
  context: ExecutionContext,
  message = readMessage(context, handler.isEvent),
): Promise<Call | undefined> {
  const { payload } = message;
  return buildMessageCall(handler, message, {
    kind: message.isAwaited ? 'request' : 'event',
    inputs: [payload, context],
    whole: payload,
    payloads: [payload],
    pattern: handler.hasManyPatterns ? message.pattern : undefined,
    variant: message.variant,
    context,
  });
}

function cannotStream({ name }: Handler): Error {
  return misuse(
    `${name} is a bidirectional stream, which would send replies before its commit. ` +
      'Remove transactional from it, and call IdempotencyService.execute() for each message.',
  );
}
