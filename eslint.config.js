import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import ts from 'typescript-eslint';

/** From the inside out. A folder may import those before it, and none after. */
const LAYERS = [
  'engine',
  'config',
  'codecs',
  'stores',
  'runtime',
  'handlers',
  'http',
  'calls',
  'wiring',
];
const FREE_OF_NEST = ['engine', 'config', 'codecs', 'stores'];
const DRIVERS = [
  'ioredis',
  'pg',
  'express',
  'fastify',
  'bullmq',
  'prom-client',
  'graphql',
  'amqplib',
];

const layerRules = LAYERS.map((layer, index) => {
  const outer = [...LAYERS.slice(index + 1), 'integrations', 'testing'].join('|');
  const patterns = [
    {
      regex: `^(\\.\\./)+((${outer})/|(idempoten|index|is-replay|current-attempt))`,
      message: 'Imports point inward.',
    },
    { group: DRIVERS, message: 'The root import loads no optional peer.' },
    FREE_OF_NEST.includes(layer)
      ? {
          group: ['@nestjs/*', 'rxjs', ...(layer === 'engine' ? ['node:http'] : [])],
          message: `${layer}/ is free of Nest.`,
        }
      : {
          group: ['@nestjs/*', '!@nestjs/common', '!@nestjs/core'],
          message: 'The root import loads no optional peer.',
        },
  ];
  return {
    files: [`lib/${layer}/**`],
    rules: { 'no-restricted-imports': ['error', { patterns }] },
  };
});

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
