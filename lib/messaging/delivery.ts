import type { ExecutionContext } from '@nestjs/common';
import type { Observable, ObservableInput } from 'rxjs';
import { isRefusal, refuse, type Refusal } from '../core/errors.js';
import type { Handler } from '../core/identity/selectors.js';
import { retryAfterSeconds } from '../http/response/problem.js';
import { refusals, stateOf } from '../nest/internals/call-state.js';
import { consumerCall } from '../core/identity/consumer-call.js';
import { runEmissions } from '../nest/message.js';
import { messageKey } from './message-key.js';
import { Delivery, watchDeliveries, type Outcome, type RabbitServer } from './transports/rabbitmq.js';

/** A handler that nacks its message and returns has failed, and must run on the redelivery. */
class TurnedDown extends Error {
  constructor(readonly emitted: unknown[]) {
    super('The handler gave its message back.');
  }
}

/** Loaded only by apps that have message handlers, since the package is optional. */
export async function prepareTransports(): Promise<void> {
  const { ServerRMQ } = await import('@nestjs/microservices');
  watchDeliveries(ServerRMQ.prototype as unknown as RabbitServer);
}

export async function toRpcException(refusal: Refusal): Promise<Error> {
  const { RpcException } = await import('@nestjs/microservices');
  const { code, message, retryable } = refusal;
  return new RpcException({
    status: 'error',
    code,
    message,
    retryable,
    retryAfter: retryAfterSeconds(refusal),
  });
}

export async function handleMessage(
  handler: Handler,
  context: ExecutionContext,
  result: Observable<unknown>,
): Promise<ObservableInput<unknown>> {
  const delivery = Delivery.enter(context);
  const verify = (emitted: unknown[]): void => {
    if (delivery?.wasTurnedDown) throw new TurnedDown(emitted);
  };
  let outcome: Outcome = 'failed';
  try {
    const key = messageKey(handler, context);
    if (key === undefined) {
      outcome = 'no key';
      return result;
    }
    const payload = context.getArgByIndex<unknown>(0);
    const call = consumerCall(handler, key, [payload, context], payload);
    const { value, replayed } = await runEmissions(handler, call, context, result, verify);
    // Its answer never passed through here, and the duplicate would wait for one for good.
    if (replayed && handler.isStreamCall) throw refuse.resultUnavailable();
    outcome = replayed ? 'ack' : 'ran';
    return value;
  } catch (error) {
    if (error instanceof TurnedDown) return error.emitted;
    outcome = settlementAfter(error, stateOf(context)?.attempt !== undefined);
    if (!isRefusal(error)) throw error;
    const exception = await toRpcException(error);
    // Nobody waits for an event, so an app may drop one that could never be accepted.
    if (error.retryable || !handler.isEvent) refusals.set(context, exception);
    throw exception;
  } finally {
    delivery?.leave(outcome, handler.settings, handler.runtime.executor.engine.gateway.pauses);
  }
}

function settlementAfter(error: unknown, handlerRan: boolean): Outcome {
  // A handler that saw the message settles it after an error of its own.
  if (!isRefusal(error)) return handlerRan ? 'failed' : 'dead-letter';
  if (error.retryable) return 'requeue';
  return error.code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' && !handlerRan ? 'ack' : 'dead-letter';
}
