import type { Options } from '@mikro-orm/core';
import type { Config } from 'drizzle-kit';
import type { PrismaConfig } from 'prisma/config';

export const drizzleKit = {
  // #region drizzle
  tablesFilter: ['!idempotency_records*'],
  // #endregion
} satisfies Partial<Config>;

export const mikroOrm = {
  // #region mikro-orm
  schemaGenerator: { skipTables: [/^idempotency_records/] },
  migrations: { snapshot: false },
  // #endregion
} satisfies Options;

export const prisma = {
  // #region prisma
  experimental: { externalTables: true },
  tables: {
    external: [
      'public.idempotency_records',
      'public.idempotency_records_leases',
      'public.idempotency_records_outbox',
    ],
  },
  // #endregion
} satisfies PrismaConfig;
