// One process stores a value, and another that has never seen an instance replays it. They run the build.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, it } from '@jest/globals';
import { startRedis } from '../../support/servers/redis.js';
import { describeWith } from '../../support/tools.js';

const ECOSYSTEM = fileURLToPath(new URL('..', import.meta.url));

const program = (build: string, load: string, port: number) => `(async () => {
  const load = async (name) => ${load}(name);
  const { createIdempotency } = await load('../../dist/${build}/core.js');
  const { RedisStore } = await load('../../dist/${build}/stores/redis/index.js');
  const { Redis } = await load('ioredis');
  const { Exclude, instanceToPlain } = await load('class-transformer');
  const { Entity } = await load('typeorm');
  const { Decimal } = await load('@prisma/client/runtime/client');
  const stripe = await load('stripe');
  const Stripe = stripe.default ?? stripe;
  const { default: mongoose } = await load('mongoose');

  class User { id = 1; password = 'secret'; }
  Exclude()(User.prototype, 'password');
  class Invoice { total() { return 5; } }
  Entity()(Invoice);
  class Receipt { id = 2; }
  const Payment = mongoose.model('Payment', new mongoose.Schema({ status: String }));

  const redis = new Redis(${port}, '127.0.0.1');
  const logger = { info() {}, warn() {}, error: console.error };
  const idempotency = createIdempotency({ store: new RedisStore(redis), logger });
  const { value, replayed } = await idempotency.run('${build}', () => ({
    user: new User(),
    invoice: new Invoice(),
    receipt: new Receipt(),
    prisma: new Decimal('1.1'),
    stripe: Stripe.Decimal.from('2.2'),
    payment: Payment.hydrate({ _id: new mongoose.Types.ObjectId(), status: 'paid' }),
  }), { process: 'pay' });
  console.log(JSON.stringify({
    replayed,
    user: instanceToPlain(value.user),
    total: value.invoice.total(),
    receipt: value.receipt,
    prisma: value.prisma instanceof Decimal && value.prisma,
    stripe: value.stripe instanceof Stripe.Decimal.zero.constructor && value.stripe,
    payment: value.payment instanceof Payment && value.payment.status,
  }));
  await idempotency.close();
  redis.disconnect();
})()`;

describeWith(['redis-server'], 'a fresh process', () => {
  it.each([
    ['CommonJS', 'cjs', 'require'],
    ['ES modules', 'esm', 'import'],
  ])(
    'finds the classes of a value under %s',
    async (_name, build, load) => {
      const { port } = await startRedis();
      const run = async () => {
        const args = ['-e', program(build, load, port)];
        const { stdout } = await promisify(execFile)(process.execPath, args, {
          cwd: ECOSYSTEM,
          timeout: 25_000,
        });
        return JSON.parse(stdout);
      };
      const seen = {
        user: { id: 1 },
        total: 5,
        receipt: { id: 2 },
        prisma: '1.1',
        stripe: '2.2',
        payment: 'paid',
      };
      expect([await run(), await run()]).toEqual([
        { ...seen, replayed: false },
        { ...seen, replayed: true },
      ]);
    },
    60_000,
  );
});
