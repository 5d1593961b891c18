import type { ExecutionContext } from '@nestjs/common';
import type { ObservableInput } from 'rxjs';
import type { Call } from '../engine/call.js';
import type { Operation } from '../engine/operation.js';
import { isRefusal } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import type { Runtime } from '../runtime.js';
import { emissionsOf, withAttempt } from './emissions.js';
import { toGraphqlError } from './graphql-refusal.js';
import type { StartHandler } from './handler-entry.js';
import { stateOf } from './internals/call-state.js';
import { dropAnswer, withAnswer } from './mutation-answer.js';
import { buildMutationCall } from './mutation-call.js';
import { keepPromise } from './promised-replays.js';
import { refusals } from './refusals.js';

export async function handleMutation(
  { engine, values, hub }: Pick<Runtime, 'engine' | 'values' | 'hub'>,
  rules: HandlerRules,
  context: ExecutionContext,
  start: StartHandler,
): Promise<ObservableInput<unknown>> {
  let call: Call | undefined;
  try {
    const { settings } = rules;
    const pending = settings.enabled ? buildMutationCall(rules, context) : undefined;
    call = await keepPromise(context, rules, pending);
    const state = stateOf(context) ?? {};
    const run = withAttempt(start, state);
    const operation: Operation = { name: rules.name, settings, context, run: emissionsOf(run) };
    if (!call) return run(engine.beginUnprotected(operation));
    // What `onReplay` returns must reach the client, so no recorded answer may take its place.
    const answered = settings.onReplay ? operation : withAnswer(operation, context, values, hub);
    const { value, replayed } = await engine.runOnce(call, answered);
    state.isReplay = replayed;
    return value;
  } catch (error) {
    dropAnswer(context);
    if (!isRefusal(error)) throw error;
    hub.refused(error, rules.origin, call);
    const exception = toGraphqlError(error);
    refusals.set(context, exception);
    throw exception;
  }
}
