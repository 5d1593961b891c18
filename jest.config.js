/** The folders of the tier that needs servers and a build. */
export const STORE_ROOTS = ['stores', 'transactions', 'processes'].map(
  (name) => `<rootDir>/test/${name}/`,
);

export const common = {
  rootDir: import.meta.dirname,
  testRegex: '\\.spec\\.ts$',
  maxConcurrency: 6,
  testTimeout: 30_000,
  // Tests often wait for a lease or a server, so a third worker finds time on two cores.
  maxWorkers: 3,
  // A worker keeps each suite's modules and AsyncLocalStorages, and slows down with every one.
  workerIdleMemoryLimit: '500MB',
  setupFilesAfterEnv: ['<rootDir>/test/support/setup.ts'],
  extensionsToTreatAsEsm: ['.ts'],
  // As tsconfig.json has it. With tsc, the first run would spend a third of its time compiling.
  transform: {
    '\\.ts$': [
      '@swc/jest',
      {
        jsc: {
          target: 'es2023',
          parser: { syntax: 'typescript', decorators: true },
          transform: {
            legacyDecorator: true,
            decoratorMetadata: true,
            useDefineForClassFields: false,
          },
        },
      },
    ],
  },
  moduleNameMapper: {
    '^nestjs-idempotency$': '<rootDir>/lib/index.ts',
    '^nestjs-idempotency/(redis|postgres|mysql|mongodb|dynamodb)$':
      '<rootDir>/lib/stores/$1/index.ts',
    '^nestjs-idempotency/core$': '<rootDir>/lib/core.ts',
    '^nestjs-idempotency/(prometheus|opentelemetry)$': '<rootDir>/lib/observability/$1.ts',
    '^nestjs-idempotency/testing$': '<rootDir>/lib/testing/index.ts',
    '^nestjs-idempotency/(\\w+)$': '<rootDir>/lib/nest/$1.ts',
    // @fastify/middie requires an ESM-only release, which Jest cannot load before Node 24.
    '^path-to-regexp$': '<rootDir>/node_modules/path-to-regexp',
    '^(\\.{1,2}/.*)\\.js$': '$1',
  },
};

/** The fast tier. */
export default {
  ...common,
  roots: ['<rootDir>/test'],
  modulePathIgnorePatterns: ['<rootDir>/test/ecosystem/'],
  testPathIgnorePatterns: STORE_ROOTS,
};
