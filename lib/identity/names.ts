// Which headers, cookies and fields say who is calling. Changing a row changes stored contexts, and the keys of events.

const MAX_REMEMBERED = 1000;
const LONGEST_REMEMBERED = 64;

/** Each request has much the same names, and the patterns that they go through are long. */
function remembering(pattern: RegExp): Pick<RegExp, 'test'> {
  const answers = new Map<string, boolean>();
  return {
    test(name): boolean {
      let answer = answers.get(name);
      if (answer !== undefined) return answer;
      answer = pattern.test(name);
      if (name.length > LONGEST_REMEMBERED) return answer;
      if (answers.size === MAX_REMEMBERED) answers.clear();
      answers.set(name, answer);
      return answer;
    },
  };
}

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
export const TENANT_FIELD = remembering(
  new RegExp(`(?:^|[/:.])(?:(?:active|current)[-_]?)?${TENANT_ID}$`, 'i'),
);
/** A user switches these, perhaps by the very request that is retried. */
export const SWITCHED_TENANT = /(?:^|\.)(?:active|current)[^.=]*=/;
/** Claims of a token. Elsewhere, `tid` may be a trace's id. */
export const TENANT_CLAIM = /^(?:iss|tid|o)$/;
export const TOKEN_FIELD = /^(?:user|auth|claims)$/;
/** Looked up by name on an instance, where they may be getters. */
export const TENANT_GETTERS = TENANTS.flatMap((name) => [`${name}Id`, `${name}_id`]);
/** Where requests, sign-in libraries and ORMs nest such fields. */
export const NESTED_FIELDS = remembering(
  /^(?:raw|user|auth|session|claims|payload|firebase|data|detail|meta|(?:app_?)?metadata|_doc|dataValues)$/i,
);
/** What a sender's tracer adds to a payload, where the transport has no headers. */
export const TRACING_FIELD =
  /^(?:trace(?:parent|state|_?context)|(?:trace|span|correlation)_?id|baggage)$/i;

/** A mesh renews the certificates that X-Forwarded-Client-Cert lists. Their URI says whose they are. */
export const CERTIFICATE_HASH = /\bHash=\w+;(?=[^,]*\bURI=)/g;

export const TENANT_HEADER = remembering(new RegExp(`(?:^|[-_])${TENANT_ID}$`));
export const IDENTITY_HEADER = remembering(
  /auth(?!ority)|api[-_]?key|token|secret|session|user|identity|principal-(?:id|name)|email|client-?cert|access-client-id/,
);
/** Whom a gateway calls for, while its own token makes it `request.user`. */
export const USER_ID_HEADER = /user[-_]?id$|on-behalf-of/;

const anyOf = (...patterns: RegExp[]): RegExp =>
  new RegExp(patterns.map(({ source }) => source).join('|'));

/** A retry may change these, even where the name sounds like an identity, as Postman-Token does. */
export const CHANGING_HEADER = anyOf(
  // Tracing and telemetry, such as X-Request-Id and X-App-Version.
  /trac(?:e|ing)|(?:^|-)(?:span|b3|sw8)|baggage|correlation|req(?:uest)?[-_]?(?:id|context|start)/,
  /sentry|newrelic|datadog|instana|x-dtpc|posthog|faro|postman|stainless|telemetry|user-agent|version$/,
  /^(?:x-unique-id|rndr-id|function-execution-id|singularityheader)$/,
  // Retries, dates, and the signatures over them, such as X-Shopify-Triggered-At and PayPal-Transmission-Sig.
  /idempoten|retr(?:y|ie)|attempt|invocation|timeout|deadline|-at$/,
  /(?:^|[-_])(?:date|time|timestamp|ts|nonce|sig|signature|hmac)(?:[-_]|$)/,
  // Checks that the caller is a person on the right page.
  /[cx]srf|antiforgery|verificationtoken|captcha|turnstile|appcheck|waf-token|^x-px-|^sec-/,
  // The connection, and what a host adds for its own use.
  /-(?:ip|port)$|ssl-session|^proxy-|^x-(?:vercel|serverless|apigateway)-/,
);

/** These count only where the name says that they carry an identity, as in X-Forwarded-User. */
export const TRANSPORT_HEADER = anyOf(
  // The connection, and negotiation.
  /^(?::|accept|content-|if-|upgrade|grpc-)/,
  /^(?:host|connection|keep-alive|te|transfer-encoding|expect|cache-control|pragma|prefer|priority|origin|referer|dnt)$/,
  // Proxies and hosts.
  /forwarded|^via$|^(?:cdn|cf|cloudfront|fastly|akamai|fly|amz|upstash)-/,
  /^x-(?:original|envoy|amzn?|azure|arr|fd|ms|goog|cloud\w*|appengine|varnish|timer|queue|scheme|kong|nginx|nf|railway)(?:-|$)/,
);

/** Whole names where possible, since `mp_session` or `NSC_AAAC` is a sign-in's. */
export const CHANGING_COOKIE = anyOf(
  // Load balancers.
  /^(?:AWS[AE]LB|GCI?LB|ARRAffinity|ApplicationGatewayAffinity|ASLBSA|BIGipServer|NSC_(?!AAAC|TMA|TASS))/,
  /^(?:SERVERID|SRVNAME|ROUTEID|route|INGRESSCOOKIE|DO-LB|heroku-session-affinity|GAESA|__VCAP_ID__|TiPMix)$/,
  // Bot filters, and the CSRF token that each response renews.
  /^(?:__cf_bm|__cflb|__cfruid|_cfuvid|cf_clearance|datadome|_abck|ak_bmsc|bm_s[vz]|aws-waf-token|XSRF-TOKEN)$/,
  /^(?:incap_ses_|visid_incap_|nlbi_|TS01[\da-f]{6}|_px)/,
  // Analytics.
  /^(?:_ga(?:t|c)?(?:_|$)|_gid$|_gcl_|__utm|_fb[pc]$|_hj|_pk_|_cl[cs]k$|_uet|_ttp$|ttcsid|_ym_|_dd_s|__hs)/,
  /^(?:ajs_|Optanon|(?:amp|AMP)_(?:MKTG_)?[\da-f]{6})|^mp_.+_mixpanel$|^ph_.+_posthog$/,
  /^(?:hubspotutk|__stripe_[ms]id|dt(?:Cookie|PC|Sa|LatC)|rx(?:Visitor|vt))$/,
);
