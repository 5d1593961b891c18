import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import ts from 'typescript-eslint';
import { noImportCycle } from './scripts/no-import-cycle.js';

/** These know no framework and no database, and every other folder may import them. */
const CORE = '{engine,transactions,identity,options,codecs,events,admin,follow-ups}/**';

const DYNAMODB = 'stores/dynamodb/**';

/** What each part of lib/ may import from the folders outside the core. */
const MAY_IMPORT = {
  [CORE]: [],
  '{runtime,errors,callbacks,time}.ts': [],
  'stores/**': [],
  [DYNAMODB]: [],
  'http/**': [],
  'messaging/**': [],
  'testing/**': ['stores'],
  '{core,create-idempotency,idempotency.service}.ts': ['stores', 'http'],
};
const FOLDERS = ['stores', 'http', 'messaging', 'nest', 'observability', 'testing'];
const DRIVERS = [
  'ioredis',
  'pg',
  'mysql2',
  'mongodb',
  'redis',
  '@aws-sdk',
  'express',
  'fastify',
  'bullmq',
  'prom-client',
  '@opentelemetry',
  'graphql',
  'amqplib',
];
const NO_OPTIONAL_PEER = 'The root import loads no optional peer.';

/** @param {string} files @param {object[]} patterns @param {string[]} ignores */
const restrict = (files, patterns, ignores = []) => ({
  files: [`lib/${files}`],
  ignores,
  rules: { 'no-restricted-imports': ['error', { patterns }] },
});

const layerRules = [
  restrict(
    '**',
    [
      {
        group: [
          ...DRIVERS.map((name) => `/${name}`),
          '@nestjs/*',
          '!@nestjs/common',
          '!@nestjs/core',
        ],
        message: NO_OPTIONAL_PEER,
      },
    ],
    [
      'lib/observability/**',
      'lib/nest/{bullmq,swagger}.ts',
      'lib/nest/internals/swagger-routes.ts',
    ],
  ),
  Object.entries(MAY_IMPORT).map(([files, allowed]) => {
    // DynamoDB's commands are classes of its SDK, and only the store's own entry point loads them.
    const drivers = DRIVERS.filter((name) => name !== '@aws-sdk' || files !== DYNAMODB);
    const others = FOLDERS.filter(
      (folder) => !files.startsWith(folder) && !allowed.includes(folder),
    );
    return restrict(files, [
      {
        regex: `^(\\.\\.?/)+(${others.join('|')})/|^(\\.\\./)+(idempoten|index|core\\.js|create-)`,
        message: 'Imports point inward.',
        allowTypeImports: files === 'testing/**',
      },
      { group: drivers.map((name) => `/${name}`), message: NO_OPTIONAL_PEER },
      { group: ['@nestjs/*'], message: 'This part works without Nest.' },
    ]);
  }),
];

export default defineConfig(
  globalIgnores(['**/dist/', '**/build/', '.tools/', 'coverage/']),
  js.configs.recommended,
  ts.configs.recommendedTypeChecked,
  {
    languageOptions: {
      parserOptions: {
        project: ['tsconfig.json', 'test/tsconfig.json'],
        tsconfigRootDir: import.meta.dirname,
      },
    },
    rules: {
      curly: ['error', 'multi-line'],
      eqeqeq: 'error',
      '@typescript-eslint/no-unused-vars': [
        'error',
        { argsIgnorePattern: '^_', varsIgnorePattern: '^_' },
      ],
    },
  },
  { files: ['**/*.js'], rules: { 'no-undef': 'off' } },
  {
    files: ['lib/**', 'sample/**'],
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
    },
  },
  layerRules,
  {
    files: ['lib/**'],
    plugins: { local: { rules: { 'no-import-cycle': noImportCycle } } },
    rules: { 'local/no-import-cycle': 'error' },
  },
  {
    files: ['test/**/*.spec.ts'],
    ignores: ['test/{stores,transactions,processes,ecosystem}/**'],
    rules: {
      'no-restricted-imports': [
        'error',
        {
          patterns: [
            {
              regex: '/support/(servers/(?!process|proxy)|databases/|ledger|redis-app)',
              message: 'The fast tier starts no server.',
            },
          ],
        },
      ],
    },
  },
  {
    // Tests need no type annotations.
    files: ['test/**'],
    rules: Object.fromEntries(
      [
        'no-unsafe-argument',
        'no-unsafe-assignment',
        'no-unsafe-call',
        'no-unsafe-member-access',
        'no-unsafe-return',
        'require-await',
      ].map((rule) => [`@typescript-eslint/${rule}`, 'off']),
    ),
  },
);
