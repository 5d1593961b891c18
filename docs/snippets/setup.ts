import { Body, Controller, Module, Post } from '@nestjs/common';
// #region setup
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency';

@Controller('orders')
class OrdersController {
  @Post()
  @Idempotent({ ttl: '1h' })
  create(@Body() order: object) {
    return { ...order, id: crypto.randomUUID() };
  }
}

@Module({ imports: [IdempotencyModule.forRoot()], controllers: [OrdersController] })
export class AppModule {}
// #endregion
