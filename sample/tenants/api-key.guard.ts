import {
  Injectable,
  UnauthorizedException,
  type CanActivate,
  type ExecutionContext,
} from '@nestjs/common';
import type { Request } from 'express';
import type { CallContext } from 'nestjs-idempotency';
import { findShop } from './shops.js';

type ShopRequest = Request & { shop?: string };

/** The API key says which shop is calling. A header that only names a shop could be forged. */
@Injectable()
export class ApiKeyGuard implements CanActivate {
  canActivate(context: ExecutionContext): boolean {
    const request = context.switchToHttp().getRequest<ShopRequest>();
    request.shop = findShop(request.get('X-API-Key'));
    if (!request.shop) throw new UnauthorizedException();
    return true;
  }
}

/** The module's `tenant`. It is asked after the guards have run. */
export function shopOf(context?: CallContext): string | undefined {
  if (context?.getType() !== 'http') return undefined;
  return context.switchToHttp().getRequest<ShopRequest>().shop;
}
