// Protects a route outside Nest, for the middleware and the Fastify plugin.
import { executionAsyncResource } from 'node:async_hooks';
import type { OutgoingHttpHeaders } from 'node:http';
import { CallAttempt, type Attempt } from '../engine/attempt.js';
import type { Call, Origin } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import { isRefusal } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import { routeName } from '../identity/store-key.js';
import { IdempotencyConfigError } from '../options/config.error.js';
import type { CallContext, IdempotentOptions } from '../options/options.js';
import { checkOptions, refuseIdleOptions, type Settings } from '../options/settings.js';
import type { Runtime } from '../runtime.js';
import { afterArrivals } from './arrivals.js';
import { isTimeoutStatus } from './outcome.js';
import { createAdapter } from './platforms/index.js';
import type { ProtectedRequest } from './protected-request.js';
import { keepJsonBodies } from './request/fingerprint.js';
import {
  findOptionConflict,
  getRequestState,
  setRequestState,
  type RequestState,
} from './request/request-state.js';
import { hasBody, rawOf, splitUrl, userOf, type HttpRequest } from './request/request.js';
import { buildRequestCall } from './request/request-call.js';
import { readHeaderKey, needsProtection } from './request/request-key.js';
import { withBodyPreview } from './request/unread-body.js';
import { isGone, isMarkedTimedOut } from './response/connection.js';
import { isFailing } from './response/detach.js';
import { sendRefusal } from './response/problem.js';
import type { HttpReplay } from './response/replay.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import { buildRoute, type Route } from './route.js';
import { serveRequest, type RequestDriver } from './serve-request.js';

/** One request as middleware or a Fastify hook has it. */
export interface Exchange {
  readonly request: HttpRequest & { idempotency?: Attempt };
  readonly response: object;
  /** The route's path pattern, if routing has happened. */
  readonly pattern: string | undefined;
  /** What tells its route from another with the same path, such as `host=a.example`. */
  readonly constraints?: readonly string[];
  /** Goes on to the handler, or with an error to the app's error handling. */
  readonly next: (error?: unknown) => void;
  /** Whether the framework's own timeout has fired on this request. */
  readonly hasTimedOut?: () => boolean;
}

export type Protect = (exchange: Exchange) => void;

export interface Mount {
  readonly protect: Protect;
  readonly settings: Settings;
}

/** Checks the options of `middleware()` or `fastify()`, and lists it among the protected handlers. */
export function mount(runtime: Runtime, name: string, options: IdempotentOptions): Mount {
  checkOptions('handler', options, name);
  const rules = runtime.rulesFor(
    { name, hasWaitingSender: true, isGivenAttempt: true },
    { source: 'http' },
    [options],
  );
  const { settings, snapshot: config, origin } = rules;
  if (settings.header === false && settings.key === undefined) {
    const fix = "With header: false, write where the key is, such as key: 'body.id'.";
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'key',
      value: undefined,
      handler: name,
      fix,
    });
  }
  if (settings.enabled) refuseIdleOptions(options, name, [{ source: 'http', settings }]);
  keepJsonBodies(runtime);
  // A node:http server may ask for its middleware anew on each request.
  if (!runtime.handlers.some((other) => String(other.config) === String(config))) {
    runtime.handlers.push({ name, ...origin, config });
  }
  const route = buildRoute(rules, 'manualResponse', runtime);
  return { protect: (exchange) => protect(rules, route, exchange), settings };
}

/** The handler finds its attempt at `request.idempotency`, whether or not the request needs protection. */
function protect(rules: HandlerRules, route: Route, exchange: Exchange): void {
  const { request, next } = exchange;
  if (!needsProtection(rules, request)) {
    request.idempotency ??= new CallAttempt();
    return next();
  }
  const earlier = getRequestState(request);
  if (earlier) next(findOptionConflict(earlier, rules));
  else new PlainDriver(rules, route, exchange).start();
}

/** Nothing shows when a plain handler ends, so it counts as one that answers from a callback. */
class PlainDriver implements RequestDriver, RequestState {
  attempt?: Attempt;
  holder?: ProtectedRequest;
  isReplay = false;
  readonly context: PlainContext;
  private readonly response: ResponseAdapter;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly earlierStatus: number;

  constructor(
    private readonly rules: HandlerRules,
    readonly route: Route,
    private readonly exchange: Exchange,
  ) {
    this.context = new PlainContext(exchange.request, exchange.response);
    this.response = createAdapter(exchange.response);
    this.earlierHeaders = this.response.headers();
    this.earlierStatus = this.response.raw.statusCode;
  }

  get given(): IdempotentOptions {
    return this.rules.given;
  }

  start(): void {
    serveRequest(this.route, this.response, this.earlierHeaders, this);
  }

  async call(): Promise<Call | undefined> {
    const { request, response } = this.exchange;
    const { key, tenant, scope, fingerprint, maxRequestSize } = this.rules.settings;
    const headerKey = readHeaderKey(this.rules, request);
    // The body may be unparsed, and is read only if a selector may need it. A webhook's sender reads it for itself.
    const selectsKey = headerKey === undefined && !this.rules.webhook?.sender;
    const mayReadBody = selectsKey ? key : fingerprint || scope || tenant;
    const readable = mayReadBody ? await withBodyPreview(request, maxRequestSize) : request;
    const inputs = [readable, new PlainContext(readable, response)] as const;
    return buildRequestCall(this.rulesOfRoute(), inputs, { headerKey, pause: afterArrivals });
  }

  /** With no pattern, the path is left out: any client could fill the metrics with paths of its choice. */
  origin(): Origin {
    return this.exchange.pattern === undefined ? this.rules.origin : this.rulesOfRoute().origin;
  }

  isWaiting(): boolean {
    const { raw } = this.response;
    return !raw.headersSent && !isFailing(raw, this.earlierStatus) && !this.hasLostBody();
  }

  hasLostBody(): boolean {
    const { request } = this.exchange;
    return hasBody(request) && !rawOf(request).readableEnded && isGone(this.response.raw);
  }

  runHandler(execution: Execution, request?: ProtectedRequest): void {
    const { attempt } = execution;
    this.exchange.request.idempotency = this.attempt = attempt;
    this.holder = request;
    // If this middleware found no key, a later one may still protect the request.
    if (attempt.key !== undefined) setRequestState(this.exchange.request, this);
    if (request) this.watchForLateUser();
    void request?.handlerReturned();
    execution.enter(() => this.exchange.next());
  }

  replay(replay: HttpReplay): void {
    this.isReplay = true;
    setRequestState(this.exchange.request, this);
    if (replay.kind === 'response') return this.response.send(replay);
    const { kind, value } = replay;
    // As Nest writes an HttpException that has only a message.
    const isMessage = kind === 'error' && typeof value === 'string';
    const { statusCode } = this.response.raw;
    this.response.sendValue(isMessage ? { statusCode, message: value } : value);
  }

  fail(error: unknown): void {
    if (!isRefusal(error)) return this.exchange.next(error);
    if (!this.isWaiting()) return;
    sendRefusal(this.response, error, this.route, this.earlierHeaders);
  }

  hasHandlerStarted(): boolean {
    return true;
  }

  mayBeTimeout(status: number): boolean {
    if (status < 400) return false;
    if (isMarkedTimedOut(this.response.raw) || this.exchange.hasTimedOut?.()) return true;
    if (!isTimeoutStatus(status)) return false;
    // A timeout of the app's own sets no flag, but it answers from a timer's callback.
    const isFromTimer = executionAsyncResource().constructor?.name === 'Timeout';
    // Express's own error page comes a turn later, when nothing shows whose error it was.
    const { 'content-security-policy': policy, 'content-type': type } = this.response.headers();
    const isErrorPage = policy === "default-src 'none'" && String(type).startsWith('text/html');
    return isFromTimer || isErrorPage;
  }

  /** Warns if the app signs users in after this middleware, which is too late to scope the key. */
  private watchForLateUser(): void {
    const { request } = this.exchange;
    const { name, settings, log } = this.rules;
    if (settings.scope !== undefined || userOf(request)) return;
    this.response.raw.on('finish', () => {
      if (!userOf(request)) return;
      log.warnOnce(
        `request.user was set after ${name}() had run. A replay skips that sign-in, so a retry needs ` +
          'the same headers as the first request. Sign the user in first, or set scope.',
      );
    });
  }

  /** One middleware may serve many routes. Each has its own default process, as each Nest handler has. */
  private rulesOfRoute(): HandlerRules {
    const { rules } = this;
    const { request, pattern, constraints = [] } = this.exchange;
    const route = pattern === undefined ? undefined : `${request.method} ${pattern}`;
    const hasOwnProcess = rules.settings.key !== undefined && rules.settings.process === undefined;
    const name = (route && routeName(route)) || `${request.method} ${splitUrl(request).path}`;
    // A webhook has no context that would tell two hosts apart.
    const ownProcess = rules.webhook ? [name, ...constraints].join(' ') : name;
    const process = hasOwnProcess ? ownProcess : rules.origin.process;
    const formerProcess = hasOwnProcess && !rules.webhook && route !== name ? route : undefined;
    return {
      ...rules,
      formerProcess,
      origin: { source: 'http', process, ...(route && { route }) },
    };
  }
}

/** Stands in for Nest's `ExecutionContext`, so that one set of options serves routes with Nest and without. */
class PlainContext implements CallContext {
  constructor(
    private readonly request: object,
    private readonly response: object,
  ) {}

  getType(): string {
    return 'http';
  }

  getArgByIndex<T>(index: number): T {
    return [this.request, this.response][index] as T;
  }

  switchToHttp(): this {
    return this;
  }

  getRequest<T>(): T {
    return this.request as T;
  }

  getResponse<T>(): T {
    return this.response as T;
  }
}
