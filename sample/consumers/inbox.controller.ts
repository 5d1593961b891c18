import { Controller } from '@nestjs/common';
import { Ctx, EventPattern, Payload, RmqContext } from '@nestjs/microservices';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type { EntityManager } from 'typeorm';
import { Receipt } from '../payments/tables.js';

interface ChargeSettled {
  eventId: string;
  charge: string;
  reference: string;
  amount: number;
}

/** Books the charges that are not made through the API, such as those at a shop's till. */
@Controller()
export class InboxController {
  /** The row and the event's key commit together. The ack waits for that commit. */
  @EventPattern<string>('charge.settled')
  @Idempotent({
    key: 'eventId',
    process: 'book-charge',
    tenant: false, // event ids are unique across shops
    required: true,
    transactional: true,
    lease: '5s', // how long the events of a dead process wait
  })
  async onSettled(
    @Payload() { charge, reference, amount }: ChargeSettled,
    @Ctx() context: RmqContext,
    @CurrentAttempt() { tx }: Attempt<EntityManager>,
  ): Promise<void> {
    await tx.insert(Receipt, { charge, reference, amount });
    (context.getChannelRef() as { ack(message: unknown): void }).ack(context.getMessage());
  }
}
