import { Controller, Logger } from '@nestjs/common';
import { Ctx, EventPattern, Payload, RmqContext } from '@nestjs/microservices';
import { Idempotent } from 'nestjs-idempotency';

interface Channel {
  ack(message: unknown): void;
  nack(message: unknown): void;
}

/** Order ids are unique across shops, so these keys need no tenant. */
@Controller()
export class ReceiptsController {
  private readonly logger = new Logger('Receipts');

  /** The handler settles the messages that it sees. The library settles the duplicates. */
  @EventPattern<string>('order.paid')
  @Idempotent({ key: 'orderId', process: 'send-receipt', tenant: false, required: true })
  async onPaid(
    @Payload() { orderId }: { orderId: string },
    @Ctx() context: RmqContext,
  ): Promise<void> {
    const channel = context.getChannelRef() as Channel;
    try {
      await this.sendReceipt(orderId);
      channel.ack(context.getMessage());
    } catch (error) {
      channel.nack(context.getMessage());
      throw error;
    }
  }

  private sendReceipt(orderId: string): Promise<void> {
    this.logger.log(`Sent the receipt for order ${JSON.stringify(orderId)}`);
    return Promise.resolve();
  }
}
