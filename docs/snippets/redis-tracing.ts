import { IORedisInstrumentation } from '@opentelemetry/instrumentation-ioredis';

// #region commands-only
new IORedisInstrumentation({ dbStatementSerializer: (command) => command });
// #endregion
