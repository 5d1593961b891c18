import { idleOptionWarnings, type Target } from '../../core/options/idle-options.js';
import { looksMinified } from '../../core/options/minified.js';
import { inheritedBy, layersOf, methodOf, wrappers } from './declarations.js';
import { hasDefaultProcess, type Handler } from './handler.js';

/** Says what may go wrong with the handlers of one class. Under `strict`, that stops the boot. */
export function warnOf(siblings: Handler[]): void {
  const enabled = siblings.filter(({ settings }) => settings.enabled);
  const strictest = enabled.find(({ settings }) => settings.strict) ?? enabled[0];
  if (!strictest) return;
  const { host } = strictest.member;
  // An option on the class is idle only if no handler has a use for it.
  for (const layer of layersOf(inheritedBy(host.prototype as object))) {
    idleOptionWarnings(layer, host.name, enabled.map(targetOf)).forEach(strictest.warnOrStop);
  }
  for (const handler of enabled) handlerWarnings(handler).forEach(handler.warnOrStop);
}

export function replacedWarning({ name, member }: Handler): string {
  return (
    `${name} is not protected, because its controller replaces it, as with ` +
    `this.${member.name} = this.${member.name}.bind(this). Nest then ignores the method's guards and interceptors. ` +
    'Remove that, or keep the copy under another name.'
  );
}

function handlerWarnings(handler: Handler): string[] {
  const { name, member, origin } = handler;
  const warnings = layersOf(inheritedBy(member.owner, member.name)).flatMap((layer) =>
    idleOptionWarnings(layer, name, [targetOf(handler)]),
  );
  const classNames = name.slice(0, -member.name.length - 1).split('>');
  if (hasDefaultProcess(handler) && classNames.some(looksMinified)) {
    warnings.push(
      `The keys of ${name} are stored under its class's name, which looks minified. That name can ` +
        "change with each build, and match another service's. Set process, such as process: 'refund'.",
    );
  }
  const joinsTransactions = handler.snapshot.transactions.includes('current');
  if (origin.source === 'method' && !joinsTransactions && !wrappers.has(methodOf(member))) {
    warnings.push(
      `Another decorator wraps ${name} from above @Idempotent(), and ends after the key is recorded as done. ` +
        'If it fails then, as a commit can, the work is lost. Write @Idempotent() above the other decorators, or set transactions.current.',
    );
  }
  return warnings;
}

function targetOf({ origin, settings, isEvent, consumer }: Handler): Target {
  return { source: consumer?.hasHeaders ? 'message' : origin.source, settings, isEvent };
}
