// What every transport must do, with real consumer processes.
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from '@jest/globals';
import { describeWith } from '../../support/tools.js';
import { RETRY_AFTER } from './stage.js';
import { handled, programsFor, subject, useBrokers, type Case } from './suite.js';

const SUBJECTS = [
  await subject('Kafka', 'kafka', 'kafka'),
  await subject('TCP', 'nest-events', 'tcp'),
  await subject('Redis', 'nest-events', 'redis'),
  await subject('NATS', 'nest-events', 'nats'),
  await subject('MQTT', 'nest-events', 'mqtt'),
  await subject('RabbitMQ with noAck', 'nest-events', 'rabbitmqNoAck'),
  await subject('RabbitMQ', 'rabbitmq', 'rabbitmq'),
  await subject('gRPC', 'grpc', 'grpc'),
  await subject('@RabbitSubscribe', 'golevelup', 'subscribe'),
  await subject('@RabbitRPC', 'golevelup', 'rpc'),
  await subject('@SqsMessageHandler', 'sqs', 'sqs'),
  await subject('@IdempotentJob', 'bullmq', 'bullmq'),
];
const BROKERS = ['nats', 'mqtt', 'rabbitmq', 'kafka', 'sqs'] as const;
const OUTAGE = 30_000;

describeWith(programsFor(BROKERS), 'a consumer', () => {
  const mustOn = useBrokers(BROKERS);
  const must = (title: string, test: Case) => mustOn(SUBJECTS, title, test);

  must('settles a duplicate, and does not run it', async (stage) => {
    await stage.send('a');
    await stage.seen('complete', 'a');
    await stage.send('a');
    await stage.seen('hit', 'a');
    await stage.flush();
    expect(await stage.finish()).toEqual(handled(['a', 'last']));
    expect(stage.log()).not.toMatch(/WARN|ERROR/);
  });

  must('runs again after it has thrown', async (stage, { redelivery }) => {
    await stage.send('a', { plan: 'throws' });
    await stage.seen('release', 'a');
    if (redelivery === 'nobody') await stage.send('a');
    await stage.seen('complete', 'a');
    await stage.flush();
    expect(await stage.finish()).toEqual(handled(['a', 'a', 'last']));
  });

  mustOn(
    SUBJECTS.filter(({ adapter }) => adapter.canAskAgain),
    "runs again after it has asked for that in its library's own way",
    async (stage) => {
      await stage.send('a', { plan: 'asks again' });
      await stage.seen('effect', 'a');
      await stage.flush();
      expect(await stage.finish()).toEqual(handled(['a', 'a', 'last']));
    },
  );

  const keepsNothing = ({ adapter }) => adapter.redelivery === 'nobody';

  mustOn(
    SUBJECTS.filter(keepsNothing),
    'runs a message with no key that nobody would keep',
    async (stage) => {
      await stage.send('keyless', { hasKey: false });
      await stage.seen('effect', 'keyless');
      expect(await stage.finish()).toEqual(handled(['keyless']));
      expect(stage.log()).toMatch(/could not deduplicate.*key is required/);
    },
  );

  const KEPT = SUBJECTS.filter((each) => !keepsNothing(each));

  mustOn(KEPT, 'rejects a message with no key, and handles the next', async (stage, adapter) => {
    const { triesBeforeDead = 1, redelivery } = adapter;
    await stage.send('keyless', { hasKey: false });
    await stage.seen('rejected', '');
    await stage.flush();
    const dead = stage.queue.countDead ? 1 : 0;
    await stage.waitFor('the dead letter', async () => !dead || stage.queue.countDead!());
    expect({
      ...(await stage.finish()),
      events: (await stage.reported('rejected')).length,
      lines: stage.log().match(/rejected a message.*IDEMPOTENCY_KEY_REQUIRED/g)?.length ?? 0,
    }).toEqual({
      ...handled(['last']),
      dead,
      events: triesBeforeDead,
      lines: redelivery === 'sender' ? 0 : triesBeforeDead,
    });
  });

  must('handles every message once after the store was down for 30 seconds', async (stage) => {
    const ids = Array.from({ length: 10 }, (_, index) => `id${index}`);
    stage.setOutage(true);
    for (const id of [...ids, ...ids]) await stage.send(id);
    await stage.waitFor('the outage', async () => (await stage.reported('error')).length > 0);
    await sleep(OUTAGE);
    const storeCalls = (await stage.reported('error')).length;
    stage.setOutage(false);
    for (const id of ids) await stage.seen('hit', id);
    await stage.flush();
    expect({ rejoins: await stage.reported('rejoin'), ...(await stage.finish()) }).toEqual({
      ...handled([...ids, 'last']),
      rejoins: [],
    });
    expect(storeCalls).toBeLessThan((2 * ids.length * OUTAGE) / RETRY_AFTER);
  });

  must('handles the redelivery after kill -9 in a handler', async (stage, { redelivery }) => {
    await stage.send('a', { plan: 'hangs' });
    await stage.seen('run', 'a');
    const [{ port }] = await stage.reported('run');
    await stage.stopWorker(port, 'SIGKILL');
    await stage.startWorker();
    if (redelivery === 'nobody') await stage.send('a');
    await stage.seen('takeover', 'a');
    await stage.seen('complete', 'a');
    await stage.flush();
    expect(await stage.finish()).toEqual(handled(['a', 'a', 'last']));
  });

  must('runs a message once that reaches two consumers at once', async (stage) => {
    await stage.startWorker();
    let lane = 0;
    await stage.waitFor('both to have their share of the lanes', async () => {
      await stage.send(`warm-up${lane}`, { lane });
      await stage.seen('complete', `warm-up${lane++}`);
      return new Set((await stage.reported('miss')).map(({ port }) => port)).size === 2;
    });
    for (const lane of [0, 1]) await stage.send('a', { plan: 'waits', lane });
    await stage.seen('run', 'a');
    const [runner] = (await stage.reported('run')).filter(({ id }) => id === 'a');
    await stage.waitFor('the other consumer', async () =>
      (await stage.reported('contention')).some(
        ({ id, port }) => id === 'a' && port !== runner.port,
      ),
    );
    await stage.openGate();
    await stage.seen('hit', 'a');
    const { runs, dead } = await stage.finish();
    expect({ runs: runs.filter((id) => id === 'a'), dead }).toEqual({ runs: ['a'], dead: 0 });
  });
});
