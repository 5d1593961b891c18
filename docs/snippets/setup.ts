import { Body, Controller, Module, Post } from '@nestjs/common';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency';

@Controller('orders')
class OrdersController {
  @Post()
  @Idempotent({ ttl: '1h' }) // the key comes from the Idempotency-Key header
  create(@Body() order: object) {
    return { ...order, id: crypto.randomUUID() };
  }
}

@Module({ imports: [IdempotencyModule.forRoot()], controllers: [OrdersController] })
export class AppModule {}
