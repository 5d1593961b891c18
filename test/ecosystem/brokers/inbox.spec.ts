import { expect, it } from '@jest/globals';
import amqp from 'amqplib';
import { chance } from '../../support/random.js';
import { startRabbit } from './servers.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { LOOPBACK, Program, until } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { poolFor } from '../../support/stores.js';
import { IS_LONG_RUN } from '../../support/tier.js';
import { afterTest, describeWith } from '../../support/tools.js';

const [EVENTS, KILLS] = IS_LONG_RUN ? [10_000, 6] : [3000, 2];
const QUEUE = 'receipts';

describeWith(['rabbitmq-server', 'postgres', 'redis-server'], "the sample's inbox", () => {
  it(`makes one row for each of ${EVENTS} events, with duplicates and kills`, async () => {
    const env = {
      RABBITMQ_URL: (await startRabbit()).url,
      DATABASE_URL: (await startPostgres()).url,
      REDIS_URL: `redis://${LOOPBACK}:${(await startRedis()).port}`,
    };
    const connection = await amqp.connect(env.RABBITMQ_URL);
    afterTest(() => connection.close());
    const channel = await connection.createChannel();
    await channel.assertQueue(QUEUE);
    const pool = poolFor(env.DATABASE_URL);
    afterTest(() => pool.end());
    const count = async (query) => Number((await pool.query(`SELECT count${query}`)).rows[0].count);

    let sent = 0;
    for (let event = 0; event < EVENTS; event++) {
      const data = { eventId: `e${event}`, charge: `c${event}`, reference: 'order', amount: 1 };
      const body = Buffer.from(JSON.stringify({ pattern: 'charge.settled', data }));
      const copies = chance('inbox', event) < 0.3 ? 2 : 1;
      for (let copy = 0; copy < copies; copy++, sent++) channel.sendToQueue(QUEUE, body);
    }
    const workers = [1, 2].map(() => {
      const worker: Program = new Program(process.execPath, ['build/sample/consumers/main.js'], {
        env,
        ready: () => worker.output.includes('are ready'),
      });
      afterTest(() => worker.stop());
      return worker;
    });
    const restart = (worker: Program) => Object.assign(worker, { output: '' }).start();
    await Promise.all(workers.map(restart));

    const rows = () => count('(*) FROM ledger');
    const rowsAtKills: number[] = [];
    for (let kill = 1; kill <= KILLS; kill++) {
      const due = (EVENTS * kill) / (KILLS + 3);
      await until('more rows', async () => (await rows()) >= due, 120_000);
      const worker = workers[kill % workers.length];
      await worker.stop('SIGKILL');
      rowsAtKills.push(await rows());
      await restart(worker);
    }

    const state = () => channel.checkQueue(QUEUE);
    const isDone = async () => (await rows()) >= EVENTS && (await state()).messageCount === 0;
    // The broker counts an unacknowledged message only once its consumer has gone.
    for (;;) {
      await until('every event', isDone, 120_000);
      await Promise.all(workers.map((worker) => worker.stop('SIGTERM')));
      await until('the consumers to go', async () => (await state()).consumerCount === 0);
      if (await isDone()) break;
      await restart(workers[0]);
    }
    expect({
      rows: await rows(),
      charges: await count('(DISTINCT charge) FROM ledger'),
      hadDuplicates: sent > EVENTS * 1.25,
      killsUnderLoad: rowsAtKills.filter((seen) => seen < EVENTS).length,
    }).toEqual({ rows: EVENTS, charges: EVENTS, hadDuplicates: true, killsUnderLoad: KILLS });
  }, 400_000);
});
