import type { Database } from '../database.js';
import { drizzleLibrary } from './drizzle.js';
import { knexLibrary } from './knex.js';
import { kyselyLibrary } from './kysely.js';
import { mikroOrmLibrary } from './mikro-orm.js';
import { pgLibrary } from './pg.js';
import { prismaLibrary } from './prisma.js';
import { sequelizeLibrary } from './sequelize.js';
import { startPostgresServer } from './server.js';
import { typeOrmLibrary, typeOrmRunnerLibrary } from './typeorm.js';

export const POSTGRES = {
  name: 'PostgreSQL',
  programs: ['postgres'],
  isolationLevels: ['READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'],
  libraries: [
    pgLibrary,
    typeOrmLibrary,
    typeOrmRunnerLibrary,
    prismaLibrary,
    drizzleLibrary,
    kyselyLibrary,
    knexLibrary,
    sequelizeLibrary,
    mikroOrmLibrary,
  ],
  start: startPostgresServer,
} satisfies Database;
