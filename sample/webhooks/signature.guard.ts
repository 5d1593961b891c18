import { createHmac } from 'node:crypto';
import {
  Injectable,
  type CanActivate,
  type ExecutionContext,
  type RawBodyRequest,
} from '@nestjs/common';
import type { Request } from 'express';
import { config } from '../config.js';
import { isSameSecret } from '../secrets.js';

/** Seconds. A captured delivery must go stale long before its key expires. */
const MAX_AGE = 300;

/** Guards run before the key is claimed, so a forged delivery cannot use up a real event's id. */
@Injectable()
export class SignatureGuard implements CanActivate {
  canActivate(context: ExecutionContext): boolean {
    const request = context.switchToHttp().getRequest<RawBodyRequest<Request>>();
    if (!config.webhookSecret || !request.rawBody) return false;

    const sentAt = Number(request.get('X-Timestamp'));
    const expected = createHmac('sha256', config.webhookSecret)
      .update(`${sentAt}.`)
      .update(request.rawBody)
      .digest('hex');
    const isFresh = Math.abs(Date.now() / 1000 - sentAt) <= MAX_AGE;
    return isFresh && isSameSecret(request.get('X-Signature') ?? '', expected);
  }
}
