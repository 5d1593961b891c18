import { DATABASES } from '../../support/databases/index.js';
import type { Library } from '../../support/databases/database.js';
import { describeLibrary, useServer } from '../../support/databases/suites.js';
import { describeWith } from '../../support/tools.js';
import { libraryContract } from '../../transactions/library-contract.js';
import { drizzleLibrary } from './libraries/drizzle.js';
import { knexLibrary } from './libraries/knex.js';
import { kyselyLibrary } from './libraries/kysely.js';
import { mikroOrmLibrary } from './libraries/mikro-orm.js';
import { mongooseLibrary } from './libraries/mongoose.js';
import { prismaLibrary, prismaOnMysql } from './libraries/prisma.js';
import { sequelizeLibrary } from './libraries/sequelize.js';
import { typeOrmLibrary, typeOrmOnMysql, typeOrmRunnerLibrary } from './libraries/typeorm.js';

// The URL tells Sequelize which database it is on.
const ON_MYSQL = [typeOrmOnMysql, prismaOnMysql, sequelizeLibrary];
const ORMS: Record<string, Library[]> = {
  PostgreSQL: [
    typeOrmLibrary,
    typeOrmRunnerLibrary,
    prismaLibrary,
    drizzleLibrary,
    kyselyLibrary,
    knexLibrary,
    sequelizeLibrary,
    mikroOrmLibrary,
  ],
  MySQL: ON_MYSQL,
  MariaDB: ON_MYSQL,
  MongoDB: [mongooseLibrary],
};

for (const database of DATABASES) {
  describeWith(database.programs, `transactions on ${database.name}`, () => {
    const server = useServer(database.start);
    for (const orm of ORMS[database.name]) {
      describeLibrary(orm, server, (rig) => libraryContract(rig, orm, database));
    }
  });
}
