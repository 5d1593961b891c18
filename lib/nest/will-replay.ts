import { Inject, Injectable, type ExecutionContext } from '@nestjs/common';
import { ApplicationConfig } from '@nestjs/core';
import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import { hasBody, rawOf, type HttpRequest } from '../http/request/request.js';
import { needsProtection, readHeaderKey } from '../http/request/request-key.js';
import { getRequestState } from '../http/request/request-state.js';
import { isRead } from '../http/request/unread-body.js';
import type { CallContext } from '../options/options.js';
import type { Runtime } from '../runtime.js';
import type { Handler } from './discovery/handler.js';
import { HandlerRegistry } from './discovery/registry.js';
import { buildMutationCall } from './graphql/mutation.js';
import { Invocation, isSameCall } from './invocation.js';
import { buildRpcCall } from './message.js';
import { buildRouteCall } from './route-driver.js';

const CONTEXT_TYPES: Partial<Record<Handler['origin']['source'], string>> = {
  http: 'http',
  message: 'rpc',
  graphql: 'graphql',
};

/** The service's `willReplay`. Whatever goes wrong here gives `false`, and shows when the key is claimed. */
@Injectable()
export class ReplayCheck {
  readonly runtime: Runtime;

  constructor(
    @Inject(HandlerRegistry) private readonly registry: HandlerRegistry,
    @Inject(ApplicationConfig) private readonly application: ApplicationConfig,
  ) {
    this.runtime = registry.runtime;
  }

  async willReplay(given: CallContext): Promise<boolean> {
    const context = given as ExecutionContext;
    if (typeof (Object(context) as Partial<ExecutionContext>).getHandler !== 'function') {
      throw misuse('willReplay() takes the ExecutionContext that Nest gives to a guard.');
    }
    const handler = this.registry.find(context);
    if (!handler || !this.canKnow(handler, context)) return false;

    const invocation = Invocation.findOrCreate(context, handler);
    const call = await this.buildCall(withoutLog(handler), context).catch(() => undefined);
    if (!invocation.replayFoundByGuard) {
      // A record with no scope may be another caller's, and the guard may be all that protects it.
      const found = call?.hasScope
        ? await this.runtime.lookup.findReplay(call).catch(() => undefined)
        : undefined;
      invocation.noteReplayCheck(found ?? call);
    }
    const replay = invocation.replayFoundByGuard;
    return replay !== undefined && isSameCall(replay, call);
  }

  /** Whether the call can be built now, and its claim is still to come and is ours to make. */
  private canKnow(handler: Handler, context: ExecutionContext): boolean {
    const { settings, origin } = handler;
    if (!settings.enabled || CONTEXT_TYPES[origin.source] !== context.getType()) return false;
    if (origin.source !== 'http') return true;

    const request = context.getArgByIndex<HttpRequest>(0);
    const waitsForBody =
      settings.fingerprint === true && hasBody(request) && !isRead(rawOf(request));
    return (
      this.registry.globalInterceptor !== undefined &&
      needsProtection(handler, request) &&
      !getRequestState(request) &&
      !waitsForBody
    );
  }

  private async buildCall(handler: Handler, context: ExecutionContext): Promise<Call | undefined> {
    switch (handler.origin.source) {
      case 'http': {
        const headerKey = readHeaderKey(handler, context.getArgByIndex(0));
        return buildRouteCall(handler, context, this.application, { headerKey });
      }
      case 'graphql':
        return buildMutationCall(handler, context);
      default:
        return buildRpcCall(handler, context);
    }
  }
}

/** A later guard may yet sign the user in, so what is missing now is no cause for a warning. */
function withoutLog(handler: Handler): Handler {
  const ignore = (): void => undefined;
  return { ...handler, log: { warnOnce: ignore, error: ignore } };
}
