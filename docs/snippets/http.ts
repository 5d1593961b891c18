import {
  Injectable,
  Logger,
  type CallHandler,
  type ExecutionContext,
  type INestApplication,
  type NestInterceptor,
} from '@nestjs/common';
import { isReplay } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { getSchemaPath, SwaggerModule, type OpenAPIObject } from '@nestjs/swagger';
import { tap } from 'rxjs';

@Injectable()
export class AuditInterceptor implements NestInterceptor {
  intercept(context: ExecutionContext, next: CallHandler) {
    const audit = () => Logger.log(`Ran ${context.getHandler().name}`);
    return next.handle().pipe(tap(() => isReplay(context) || audit()));
  }
}

export function publish(app: INestApplication, config: Omit<OpenAPIObject, 'paths'>) {
  // #region swagger
  const document = SwaggerModule.createDocument(app, config);
  SwaggerModule.setup('docs', app, documentIdempotency(app, document));
  // #endregion
}

export class ApiError {}

export function publishWithOwnErrors(app: INestApplication, config: Omit<OpenAPIObject, 'paths'>) {
  const document = SwaggerModule.createDocument(app, config, { extraModels: [ApiError] });
  documentIdempotency(app, document, { errorSchema: { $ref: getSchemaPath(ApiError) } });
  return document;
}
