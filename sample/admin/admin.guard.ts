import { Injectable, type CanActivate, type ExecutionContext } from '@nestjs/common';
import type { Request } from 'express';
import { config } from '../config.js';
import { isSameSecret } from '../secrets.js';

/** Refuses everyone until a token is configured. */
@Injectable()
export class AdminGuard implements CanActivate {
  canActivate(context: ExecutionContext): boolean {
    if (!config.adminToken) return false;
    const given = context.switchToHttp().getRequest<Request>().get('Authorization') ?? '';
    return isSameSecret(given, `Bearer ${config.adminToken}`);
  }
}
