/** What is used of OpenTelemetry's context manager. */
interface ContextManager {
  active(): { setValue(key: symbol, value: unknown): unknown };
  with<T>(context: unknown, action: () => T): T;
}

/** Where every copy of @opentelemetry/api 1.x finds what the SDK has registered. So nothing need be imported. */
const API = Symbol.for('opentelemetry.js.api.1');
/** The key that `suppressTracing` of @opentelemetry/core sets. */
const SUPPRESS_TRACING = Symbol.for('OpenTelemetry SDK Context Key SUPPRESS_TRACING');

/**
 * Sends a statement that holds a record, with no span. The mysql2 instrumentation copies a statement's text
 * into its span, and can fill in bound values too. `send` must open no connection, since that connection's
 * later callbacks would be untraced as well.
 */
export function untraced<T>(send: () => T): T {
  const manager = (globalThis as { [API]?: { context?: ContextManager } })[API]?.context;
  return manager ? manager.with(manager.active().setValue(SUPPRESS_TRACING, true), send) : send();
}
