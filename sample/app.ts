import {
  Module,
  ValidationPipe,
  type INestApplication,
  type NestApplicationOptions,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { IdempotencyModule } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { Connections, ConnectionsModule } from './connections.js';
import { OperationsController } from './operations.controller.js';
import { OrdersController } from './orders/orders.controller.js';
import { FakeProvider } from './payments/fake-provider.js';
import { PaymentsController } from './payments/payments.controller.js';

@Module({ controllers: [PaymentsController], providers: [FakeProvider] })
class PaymentsModule {}

@Module({
  imports: [
    ConnectionsModule,
    IdempotencyModule.forRootAsync({ useExisting: Connections }),
    ...(process.env.DATABASE_URL ? [PaymentsModule] : []),
  ],
  controllers: [OrdersController, OperationsController],
})
class AppModule {}

export async function createApp(options?: NestApplicationOptions): Promise<INestApplication> {
  const app = await NestFactory.create(AppModule, options);
  app.useGlobalPipes(new ValidationPipe({ transform: true }));

  const document = SwaggerModule.createDocument(
    app,
    new DocumentBuilder().setTitle('Orders').build(),
  );
  SwaggerModule.setup('docs', app, documentIdempotency(app, document));
  return app;
}
