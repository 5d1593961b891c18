import type { ModulesContainer } from '@nestjs/core';
import { misuse } from '../errors.js';
import type { FollowUpCall, FollowUpFunction, FollowUpRunner } from '../follow-ups/runner.js';
import { listInstances } from './internals/container.js';

/** On a prototype: the method of each follow-up, by the follow-up's name. */
const FOLLOW_UPS = Symbol('idempotency follow-ups');

type Declared = readonly (readonly [name: string, method: string | symbol])[];

/**
 * Makes a method of a provider or a controller the follow-up of this name, for a step's `undo` or for
 * `afterCommit`. It runs at least once, and again until it returns, so it must be safe to repeat.
 *
 * - It runs outside any request and any transaction, so its class must not be request-scoped.
 * - If it throws or outlasts `maxRunTime`, it comes again after a pause that grows to a few minutes. If its
 *   instance dies, another takes it after the `lease`.
 * - A key's undos start in the reverse order of their steps, and one that throws does not hold up the rest. Other
 *   follow-ups have no order, and many may run at once.
 * - A script must await `app.close()`, or the follow-ups of its calls may be left to another instance.
 *
 * @example
 * ```ts
 * @FollowUp('paid')
 * publish({ data, key }: FollowUpCall<{ id: number }>) {
 *   return this.queue.add('paid', data, { jobId: key });
 * }
 * ```
 */
export function FollowUp(
  name: string,
): <Method extends (call: FollowUpCall<never>) => unknown>(
  target: object,
  method: string | symbol,
  descriptor: TypedPropertyDescriptor<Method>,
) => void {
  return (target, method, descriptor): void => {
    if (typeof target === 'function' || !descriptor) {
      throw misuse(`@FollowUp(${JSON.stringify(name)}) goes on a method that is not static.`);
    }
    // An override may repeat the decorator.
    const others = declaredOn(target).filter((each) => each[0] !== name || each[1] !== method);
    Reflect.defineMetadata(FOLLOW_UPS, [...others, [name, method]], target);
  };
}

export function registerFollowUps(modules: ModulesContainer, runner: FollowUpRunner): void {
  // A class that several modules provide has several instances, and any of them will do.
  const seen = new Set<unknown>();
  for (const { instance, isScoped } of listInstances(modules)) {
    const prototype = Object.getPrototypeOf(instance) as object | null;
    if (!prototype || seen.has(prototype)) continue;
    seen.add(prototype);
    for (const [name, method] of declaredOn(prototype)) {
      if (isScoped()) {
        throw misuse(
          `${prototype.constructor.name}.${String(method)} is a follow-up, which runs outside any request. ` +
            'Move it to a provider that is not request-scoped or transient, and injects none that is request-scoped.',
        );
      }
      runner.register(name, (call) =>
        (Reflect.get(instance, method) as FollowUpFunction).call(instance, call),
      );
    }
  }
}

function declaredOn(prototype: object): Declared {
  return (Reflect.getMetadata(FOLLOW_UPS, prototype) ?? []) as Declared;
}
