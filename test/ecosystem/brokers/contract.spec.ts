// What every transport must do, with real consumer processes.
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from '@jest/globals';
import { IS_LONG_RUN } from '../../support/tier.js';
import { describeWith } from '../../support/tools.js';
import type { SetUp } from './adapter.js';
import { LEASE, RETRY_AFTER, type Stage } from './stage.js';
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
  await subject('JetStream', 'jetstream', 'jetStream'),
];
/** Set-ups that count a message's deliveries in a way of their own. */
const LIMITED = [
  await subject('SQS with handleMessageTimeout', 'sqs', 'timesOut'),
  await subject('BullMQ with maxStartedAttempts', 'bullmq', 'limitedStarts'),
  await subject('BullMQ with @Idempotent', 'bullmq', 'plain'),
];
const BROKERS = ['nats', 'mqtt', 'rabbitmq', 'kafka', 'sqs'] as const;
/** Longer than a Kafka session, and than all the deliveries that a queue allows. */
const OUTAGE = IS_LONG_RUN ? 30_000 : 9000;

const isRedelivered = ({ adapter }) => adapter.redelivery === 'broker';

describeWith(programsFor(BROKERS), 'a consumer', () => {
  const mustOn = useBrokers(BROKERS);
  const must = (title: string, test: Case, setUp?: SetUp) => mustOn(SUBJECTS, title, test, setUp);

  must('settles a duplicate, and does not run it', async (stage, { hasMessageId }) => {
    await stage.send('a');
    await stage.seen('complete', 'a');
    await stage.send('a');
    await stage.seen('hit', 'a');
    const byId = hasMessageId ? ['b', 'c'] : [];
    for (const [index, id] of [...byId, ...byId].entries()) {
      // Another payload under the same id is other work.
      await stage.send(id, { key: null, messageId: 'id' });
      await stage.seen(index < 2 ? 'complete' : 'hit', 'id', 1 + (index % 2));
      // JetStream drops an id that it has just seen.
      await sleep(300);
    }
    await stage.flush();
    expect(await stage.finish()).toEqual(handled(['a', ...byId, 'last']));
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

  mustOn(
    SUBJECTS.filter(({ adapter, name }) => adapter.redelivery !== 'sender' && name !== 'rpc'),
    'runs an event with no usable key that nobody would keep',
    async (stage) => {
      const long = 'k'.repeat(300);
      const keys = { empty: '', long, missing: null, nameless: 'order:undefined' };
      for (const [id, key] of Object.entries(keys)) {
        await stage.send(id, { key });
        await stage.seen('effect', id);
      }
      await stage.send('long', { key: long });
      await stage.waitFor('the duplicate', async () => (await stage.reported('hit')).length > 0);
      await stage.flush();
      expect(await stage.finish()).toEqual(handled([...Object.keys(keys), 'last'].sort()));
      expect(stage.log()).toContain('ran a message that it could not deduplicate');
    },
    { hasDeadLetters: false },
  );

  const KEPT = SUBJECTS.filter(({ adapter }) => adapter.keepsRejected);

  mustOn(KEPT, 'rejects a message with no key, and handles the next', async (stage, adapter) => {
    const { triesBeforeDead = 1, redelivery } = adapter;
    await stage.send('keyless', { key: null });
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

  const rejectLate =
    (hasDeadLetters: boolean): Case =>
    async (stage, { triesBeforeDead = 1, redelivery, keepsRejected }) => {
      await stage.undo('late');
      await stage.send('late');
      await stage.seen('rejected', 'late');
      await stage.flush();
      const dead = hasDeadLetters && keepsRejected && stage.queue.countDead ? 1 : 0;
      await stage.waitFor('the dead letter', async () => !dead || stage.queue.countDead!());
      const tries = dead ? triesBeforeDead : 1;
      expect({
        ...(await stage.finish()),
        events: (await stage.reported('rejected')).length,
        lines: stage.log().match(/rejected a message.*IDEMPOTENCY_UNDONE/g)?.length ?? 0,
      }).toEqual({
        ...handled(['last']),
        dead,
        events: tries,
        lines: redelivery === 'sender' ? 0 : tries,
      });
    };
  mustOn(
    SUBJECTS.filter(({ title }) => IS_LONG_RUN || ['TCP', 'RabbitMQ'].includes(title)),
    'rejects a late message whose work is undone, and handles the next',
    rejectLate(true),
  );
  if (IS_LONG_RUN) {
    mustOn(
      KEPT.filter(isRedelivered),
      'reports and settles a late message that nobody would keep',
      rejectLate(false),
      { hasDeadLetters: false },
    );
  }

  const outlastOutage = async (stage: Stage, earlier: string[] = []) => {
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
      ...handled([...earlier, ...ids, 'last']),
      rejoins: [],
    });
    expect(storeCalls).toBeLessThan((2 * ids.length * OUTAGE) / RETRY_AFTER);
  };
  mustOn(
    SUBJECTS.filter((each) => !isRedelivered(each)),
    'handles every message once after an outage',
    (stage) => outlastOutage(stage),
  );
  mustOn(
    [...SUBJECTS.filter(isRedelivered), ...LIMITED],
    'uses up no delivery on the claim of a dead consumer, or on an outage with a long backlog',
    async (stage) => {
      await stage.claim('claimed', LEASE);
      await stage.send('claimed');
      await stage.seen('complete', 'claimed');
      await outlastOutage(stage, ['claimed']);
    },
    { module: { maxHeldMessages: 1, onConflict: 'reject' }, prefetch: 0 },
  );

  mustOn(
    SUBJECTS.filter(({ adapter }) => adapter.redelivery !== 'sender'),
    'shuts down while messages wait, and loses no work',
    async (stage, { redelivery }) => {
      await stage.claim('taken', 3_600_000);
      await stage.send('taken');
      await stage.seen('contention', 'taken');
      stage.setOutage(true);
      await stage.send('held', { lane: 1 });
      await stage.seen('error', redelivery === 'nobody' ? 'held' : 'taken');
      const [{ port }] = await stage.reported('ready');
      await stage.stopWorker(port, 'SIGTERM');
      expect({
        runs: await stage.idsOf('run'),
        left: (await stage.queue.countLeft?.()) ?? 0,
        hasClosed: (await stage.reported('closed')).length > 0,
      }).toEqual({
        ...(redelivery === 'nobody' ? { runs: ['held'], left: 0 } : { runs: [], left: 2 }),
        hasClosed: true,
      });
    },
    { module: { lease: '1h' } },
  );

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

  must(
    'runs a message once that reaches two consumers at once',
    async (stage, { ignoresLanes }) => {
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
          ({ id, port }) => id === 'a' && (port !== runner.port || ignoresLanes),
        ),
      );
      await stage.openGate();
      await stage.seen('hit', 'a');
      const { runs, dead } = await stage.finish();
      expect({ runs: runs.filter((id) => id === 'a'), dead }).toEqual({ runs: ['a'], dead: 0 });
    },
  );
});
