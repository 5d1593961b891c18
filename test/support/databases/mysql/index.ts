import { MARIADB, MYSQL } from '../../servers/mysql.js';
import type { Database } from '../database.js';
// The URL tells Sequelize which database it is on.
import { sequelizeLibrary } from '../postgres/sequelize.js';
import { mysql2Library } from './mysql2.js';
import { prismaLibrary } from './prisma.js';
import { startMysqlServer } from './server.js';
import { typeOrmLibrary } from './typeorm.js';

export const MYSQL_DATABASES = Object.entries({ MySQL: MYSQL, MariaDB: MARIADB }).map(
  ([name, program]) =>
    ({
      name,
      programs: [program],
      isolationLevels: ['READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'],
      libraries: [mysql2Library, typeOrmLibrary, prismaLibrary, sequelizeLibrary],
      start: () => startMysqlServer(program),
    }) satisfies Database,
);
