// Which headers, cookies and fields say who is calling. Changing a row changes stored contexts, and the keys of events.

const TENANTS = [
  'tenant',
  'org',
  'organization',
  'organisation',
  'workspace',
  'account',
  'shop',
  'channel',
  'issuer',
];
const TENANT_ID = `(?:(?:${TENANTS.join('|')})(?:[-_]?(?:id|uuid|slug|code|key|domain))?|tenant[-_]?name)`;

/** `tenantId`, `active_org_id`, and a token's `https://example.com/org`. */
export const TENANT_FIELD = new RegExp(`(?:^|[/:.])(?:(?:active|current)[-_]?)?${TENANT_ID}$`, 'i');
/** Only in a token, since elsewhere `tid` may be a trace's id. */
export const TENANT_CLAIM = /^(?:iss|tid)$/;
/** Looked up by name on an instance, where they may be getters. */
export const TENANT_GETTERS = TENANTS.flatMap((name) => [`${name}Id`, `${name}_id`]);
/** Where requests, sign-in libraries, ORMs and event envelopes nest such fields. */
export const NESTED_FIELDS =
  /^(?:raw|user|auth|claims|payload|data|detail|meta|(?:app_?)?metadata|_doc|dataValues)$/i;

export const TENANT_HEADER = new RegExp(`(?:^|[-_])${TENANT_ID}$`);
export const IDENTITY_HEADER = /auth(?!ority)|api[-_]?key|token|session|user/;

const anyOf = (...patterns: RegExp[]): RegExp =>
  new RegExp(patterns.map(({ source }) => source).join('|'));

export const CSRF = /[cx]srf|antiforgery|verificationtoken/i;

/** A retry may change these, even where the name sounds like an identity, as Postman-Token does. */
export const CHANGING_HEADER = anyOf(
  // Tracing and telemetry.
  /trac(?:e|ing)|(?:^|-)(?:span|b3|sw8)|baggage|correlation|req(?:uest)?[-_]?(?:id|context|start)/,
  /sentry|newrelic|datadog|instana|x-dtpc|posthog|postman|stainless|telemetry|user-agent|version$/,
  // Retries, dates, and the signatures over them.
  /idempoten|retr(?:y|ie)|attempt|invocation|timeout|deadline|-at$/,
  /(?:^|[-_])(?:date|time|timestamp|ts|nonce|sig|signature|hmac)(?:[-_]|$)/,
  // Checks that the caller is a person on the right page.
  /captcha|turnstile|appcheck|^sec-/,
  CSRF,
  /^proxy-|^x-vercel-/,
);

/** These count only where the name says that they carry an identity, as in X-Forwarded-User. */
export const TRANSPORT_HEADER = anyOf(
  // The connection, and negotiation.
  /^(?::|accept|content-|if-|upgrade|grpc-)/,
  /^(?:host|connection|keep-alive|te|transfer-encoding|expect|cache-control|pragma|prefer|priority|origin|referer|dnt)$/,
  // Proxies and hosts.
  /forwarded|(?:real|client|connecting)-ip|^via$|^(?:cdn|cf|cloudfront|fastly|akamai|fly|amz|upstash)-/,
  /^x-(?:original|envoy|amzn?|azure|arr|fd|ms|goog|cloud\w*|appengine|varnish|timer|queue|scheme|kong|nginx|nf|railway)(?:-|$)/,
);

export const CHANGING_COOKIE = anyOf(
  // Load balancers and bot filters.
  /^(?:AWS[AE]LB|GCI?LB|ARRAffinity|ApplicationGatewayAffinity|ASLBSA|BIGipServer|NSC_|TS01|__cf|_cfuvid|cf_clearance)/,
  /^(?:SERVERID|SRVNAME|ROUTEID|route|INGRESSCOOKIE|DO-LB|heroku-session-affinity|datadome|_abck|ak_bmsc|bm_s[vz])$/,
  /^(?:incap_ses|visid_incap|nlbi)_/,
  // Analytics.
  /^(?:_ga(?:t|c)?(?:_|$)|_gid$|_gcl_|__utm|_fb[pc]$|_hj|_pk_|_cl[cs]k$|_uet|_ttp$|_dd_s|__hs|hubspotutk$|__stripe_[ms]id$)/,
  /^(?:ajs_|amp_|AMP_|mp_|ph_|ai_(?:user|session)$|dt(?:Cookie|PC|Sa|LatC)|rx(?:Visitor|vt)|Optanon)/,
);
