// All that the library changes on the app's classes after they are decorated.
import type { Class } from '../../codecs/codec.js';
import { CallInterceptor, claimInterceptor } from '../interceptors.js';
import {
  addHiddenParameter,
  hasHiddenParameter,
  interceptorsOf,
  setInterceptors,
} from '../internals/metadata.js';
import { wrapOutermost, wrapRoute } from '../method-wrapper.js';
import { listMembers, methodOf } from './declarations.js';
import { misplaced, type Handler } from './handler.js';

const OURS: unknown[] = [CallInterceptor, claimInterceptor];

/** Puts the app's own interceptors of each message handler and mutation between our two. */
export function bindMessagesAndMutations(handlers: Handler[]): void {
  for (const { name, member } of handlers.filter(isMessageOrMutation)) {
    wrapOutermost(member.owner, member.name);
    const method = methodOf(member);
    if (![method, member.host].flatMap(interceptorsOf).includes(CallInterceptor)) {
      throw misplaced(
        name,
        'An override or another decorator has replaced the decorated method. Write @Idempotent() on this one, above its other decorators.',
      );
    }
    arrangeInterceptors(method, { first: CallInterceptor, last: claimInterceptor });
    if (hasAppInterceptors(member.host)) {
      arrangeInterceptors(member.host, { first: CallInterceptor });
    }
  }
}

/** Lets a provider's method see how the decorators above `@Idempotent()` end. */
export function bindMethod({ origin, member }: Handler): void {
  if (origin.source === 'method') wrapOutermost(member.owner, member.name);
}

/**
 * Each interceptor costs Nest 10 and 11 more than a claim does. So a route gets the inner one only if
 * another lies between it and the global one. Returns whether that is so.
 */
export function bindRoute(handler: Handler, isLastGlobal: boolean): boolean {
  const { host, owner, name } = handler.member;
  addHiddenParameter(owner.constructor, name);
  wrapRoute(owner, name);

  const method = methodOf(handler.member);
  const needsInner = !isLastGlobal || [host, method].some(hasAppInterceptors);
  // Another class or another app may have bound it to this same method, and still need it.
  const isBound = needsInner || isClaimBound(handler);
  arrangeInterceptors(method, { last: isBound && claimInterceptor });
  return needsInner;
}

/** An override inherits the hidden parameter, and so does a bound copy on the instance. Neither may see it. */
export function hideParameterFromOverrides(host: Class, controller: object): void {
  for (const { owner, name } of listMembers(host)) {
    if (!hasHiddenParameter(host, name)) continue;
    wrapRoute(owner, name);
    if (Object.hasOwn(controller, name)) wrapRoute(controller, name);
  }
}

function isMessageOrMutation({ origin }: Handler): boolean {
  return origin.source === 'message' || origin.source === 'graphql';
}

export function isClaimBound({ member }: Handler): boolean {
  return interceptorsOf(methodOf(member)).includes(claimInterceptor);
}

/** Decorators add interceptors in the order in which they were written. This moves ours to the ends of the list. */
function arrangeInterceptors(
  target: object,
  { first, last }: { first?: unknown; last?: unknown },
): void {
  const others = interceptorsOf(target).filter((each) => !OURS.includes(each));
  setInterceptors(target, [first, ...others, last].filter(Boolean));
}

function hasAppInterceptors(target: object): boolean {
  return interceptorsOf(target).some((each) => !OURS.includes(each));
}
