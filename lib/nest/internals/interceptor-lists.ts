// Checked against Nest 10.0, 10.4, 11.2 and 12.7, which run a class's interceptors and then a method's, in order.
import { metadata, NEST } from './metadata.js';

export function interceptorsOf(target: object): unknown[] {
  return (metadata(NEST.interceptors, target) ?? []) as unknown[];
}

/**
 * Decorators add interceptors in whatever order they were written. This takes `ours` out of a list,
 * and puts back those of them that must come `first` and `last`. Apps in one process share the list.
 */
export function arrangeInterceptors(
  target: object,
  ours: readonly unknown[],
  { first, last }: { first?: unknown; last?: unknown },
): void {
  const others = interceptorsOf(target).filter((each) => !ours.includes(each));
  Reflect.defineMetadata(NEST.interceptors, [first, ...others, last].filter(Boolean), target);
}
