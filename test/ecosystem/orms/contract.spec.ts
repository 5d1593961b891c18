import { readFileSync } from 'node:fs';
import { expect, it } from '@jest/globals';
import { describeLibrary, useServer } from '../../support/databases/suites.js';
import { IS_LONG_RUN } from '../../support/tier.js';
import { describeWith } from '../../support/tools.js';
import { libraryContract } from '../../transactions/library-contract.js';
import { COLUMNS, ROWS } from './matrix.js';

/** In CI the other cells run only the cases that depend on the library and the database together. */
const WHOLE_IN_CI: Record<string, RegExp> = {
  PostgreSQL: /^(TypeORM 1|Prisma 7|Drizzle|Kysely|Knex|Sequelize$|MikroORM 6)/,
  MySQL: /^(TypeORM 1|Prisma 7|Sequelize$)/,
  MariaDB: /^(TypeORM 1|Prisma 7|Sequelize$)/,
  MongoDB: /^(Mongoose|MikroORM 6|TypeORM 1)/,
};

for (const { database, libraries } of COLUMNS) {
  describeWith(database.programs, `transactions on ${database.name}`, () => {
    const server = useServer(database.start);
    for (const library of libraries) {
      const isWhole = IS_LONG_RUN || WHOLE_IN_CI[database.name].test(library.name);
      describeLibrary(library, server, (rig) =>
        libraryContract(rig, library, database, { isWhole }),
      );
    }
  });
}

it("the manual's table names the databases on which each library is tested, and no other", () => {
  const manual = readFileSync('docs/reference/transactions.md', 'utf8');
  const rows = manual.matchAll(
    /^\| (\w+) (?:([\d.]+)(?: and (\d+))?)? *\| `.+\(work\)` +\| (.+?) +\|$/gm,
  );
  const claimed = [...rows].flatMap(([, name, first, second, databases]) =>
    (first
      ? [first, second].filter(Boolean).map((version) => `${name} ${version}`)
      : [name]
    ).flatMap((library) => databases.split(', ').map((database) => `${library} on ${database}`)),
  );
  const tested = COLUMNS.flatMap(({ database, libraries }) =>
    libraries.map(({ name }) => `${ROWS.find((row) => name.startsWith(row))} on ${database.name}`),
  );
  // The text below the table has these, since they take no `run`.
  const withStoreSession = ['TypeORM 0.3 on MongoDB', 'TypeORM 1 on MongoDB'];

  expect(new Set([...claimed, ...withStoreSession])).toEqual(new Set(tested));
});
