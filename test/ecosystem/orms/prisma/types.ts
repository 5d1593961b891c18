// Never run. It compiles only if the manual's code fits the client that Prisma generates.
import type { Prisma, PrismaClient } from '@prisma/client';
import type { Attempt } from 'nestjs-idempotency';
import { withPrisma } from '../../../../docs/snippets/orms.js';
import { viaPrisma } from '../../../../docs/snippets/transactions.js';

declare const prisma: PrismaClient;

withPrisma(prisma);

export async function pay(attempt: Attempt<Prisma.TransactionClient>): Promise<number> {
  const { id } = await attempt.tx.effect.create({ data: { name: 'payment' } });
  await prisma.$transaction((tx) => attempt.completeIn(tx, id));
  await prisma.$transaction((tx) => attempt.completeIn(viaPrisma(tx), id));
  return id;
}
