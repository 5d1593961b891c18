import type { ExecutionContext } from '@nestjs/common';
import type { ObservableInput } from 'rxjs';
import type { Call } from '../engine/call.js';
import { EMISSIONS } from '../engine/hooks.js';
import { emissionsWork } from '../engine/work.js';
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
  { executor, hub }: Pick<Runtime, 'executor' | 'hub'>,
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
    const emit = emissionsOf(run);
    const plainWork = emissionsWork(executor.values, (attempt) => emit(attempt), {
      ...settings,
      context,
    });
    // What `onReplay` returns must reach the client, so no recorded answer may take its place.
    const answered = call && !settings.onReplay ? withAnswer(plainWork, context, hub) : plainWork;
    const work = executor.withHooks(answered, EMISSIONS, settings, rules.name);
    if (!call) return run(executor.unprotectedAttempt(work));
    const { value, replayed } = await executor.perform(call, work);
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
