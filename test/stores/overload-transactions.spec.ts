import { expect, it, jest } from '@jest/globals';
import { sleep } from '../support/clock.js';
import type { Database } from '../support/databases/database.js';
import { MYSQL_DATABASES, POSTGRES } from '../support/databases/index.js';
import { useServer } from '../support/databases/suites.js';
import { keys, tally } from '../support/instances.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, describeWith } from '../support/tools.js';
import { distantStore, inGroups, sqlKinds, TIME_LIMIT, type Kind } from './distant.js';

jest.setTimeout(TIME_LIMIT);

const TRANSACTIONAL = { process: 'default', transactional: true };

/** Past the 10 seconds for which a call waits for a connection. */
const DEADLOCK = 15_000;

/** Where the transactions of the library get their connections. Each has ten. */
const SET_UPS = {
  "the store's URL": (distant) => distant.startInstance(),
  "the app's pool": (distant, client) => distant.startInstance({}, client.nonTransactions.pool),
  'transactions.run': (distant, client) => distant.startInstance(client.options),
};

/** How a transactional handler may ask for a second transaction, in which it is to `write`. */
const SECOND_TRANSACTIONS = {
  'a nested call': ({ app, attempt, write }) =>
    app.service.execute(`inner-${attempt.key}`, ({ tx }) => write(tx), TRANSACTIONAL),
  'a step': ({ attempt, write }) => attempt.step('inner', write, { transactional: true }),
  'a step of a nested call that stays out of the first': ({ app, attempt, write }) =>
    app.service.execute(
      `inner-${attempt.key}`,
      (inner) => inner.step('inner', write, { transactional: true }),
      { process: 'default', transactional: false },
    ),
  'store.transaction()': ({ app, write }) => app.store.transaction(write),
  "the app's own code": ({ client, write }) => client.transaction(write),
};

const databases: Database[] = [POSTGRES, ...MYSQL_DATABASES];

for (const database of databases.filter(({ name }) =>
  sqlKinds('PostgreSQL').includes(name as Kind),
)) {
  describeWith(database.programs, database.name, () => {
    const server = useServer(database.start);

    async function connect() {
      const distant = await distantStore(database.name as Kind, server().url);
      const client = await database.driver.connect(distant.url, 10);
      afterTest(() => client.close());
      return { distant, client };
    }

    const setUps = Object.keys(SET_UPS);
    // The first two join the handler's transaction, as test/transactions shows.
    const ways = Object.keys(SECOND_TRANSACTIONS).slice(IS_LONG_RUN ? 0 : 2);

    // The library knows neither the size of the pool behind `transactions.run`, nor who else draws on it.
    const drawsOnRunsPool = (setUp, way) =>
      setUp === 'transactions.run' && /stays out|own code/.test(way);
    const cases = setUps.flatMap((setUp) => ways.map((way) => [setUp, way]));

    it.each(cases.filter(([setUp, way]) => !drawsOnRunsPool(setUp, way)))(
      'with %s, serves twelve handlers that each open a second transaction through %s',
      async (setUp, way) => {
        const { distant, client } = await connect();
        const app = await SET_UPS[setUp](distant, client);
        const write = async (tx) => void (await client.insert(tx, 'second'));
        let timer: NodeJS.Timeout;
        const deadlock = new Promise((_, reject) => {
          timer = setTimeout(() => reject(new Error('deadlock')), DEADLOCK);
        });
        const handler = async (attempt) => {
          await client.insert(attempt.tx, 'first');
          // Time for the others to take their connections. A gate would demand that all run at once.
          await sleep(150);
          const second = SECOND_TRANSACTIONS[way]({ app, attempt, client, write });
          await Promise.race([second, deadlock]);
          return 'paid';
        };

        const answers = await Promise.all(
          keys(12).map((key) => app.call(key, handler, TRANSACTIONAL)),
        ).finally(() => clearTimeout(timer));
        expect({ answers: tally(answers), effects: tally(await server().effects()) }).toEqual({
          answers: { paid: 12 },
          effects: { first: 12, second: 12 },
        });
      },
    );

    it('serves new calls, and leaves no key in use, after a burst of 1,500 transactional ones', async () => {
      const { distant, client } = await connect();
      const [app, observer] = await Promise.all([distant.startInstance(), distant.startObserver()]);
      const pay = async ({ tx, key }) => (await client.insert(tx, key), 'paid');

      const answers = await Promise.all(keys(1500).map((key) => app.call(key, pay, TRANSACTIONAL)));
      const paid = keys(1500).filter((_, index) => answers[index] === 'paid');
      const effects = await server().effects();
      const newCalls = tally(await Promise.all(keys(20, 'new').map((key) => app.call(key))));
      const newTransaction = await app.call('new', pay, TRANSACTIONAL);
      const retries = tally(await inGroups(250, keys(1500), (key) => observer.call(key)));

      // Ten connections cannot serve them all in the time for which a call waits for one.
      const refused = answers.filter((answer) => answer === 'STORE_UNAVAILABLE').length;
      expect({ answered: paid.length + refused, newCalls, newTransaction, retries }).toEqual({
        answered: 1500,
        newCalls: { ran: 20 },
        newTransaction: 'paid',
        retries: tally(answers.map((answer) => (answer === 'paid' ? 'paid' : 'ran'))),
      });
      expect(effects.toSorted()).toEqual(paid.toSorted());
    });
  });
}
